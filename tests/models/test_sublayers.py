"""A family with two residual streams, and a GELU MLP beside its experts, written in this file
alone, goes through calibration, parity, the probe, the CPU's kernels and a GPU."""

import json
import sys
from dataclasses import dataclass

import pytest
import torch

import ktconvert
import ktrt
import tiny_models
from ktconvert.sources import open_source
from ktformats.reader import Pack
from ktrt.backends.reference import ReferenceOps
from ktrt.models import FAMILIES
from ktrt.models.blocks import Attention, Block, Mlp, Moe, Norm, softmax_router
from ktrt.models.decoder import Decoder
from ktrt.models.family import Family
from ktrt.models.layer import Layer, Sublayer
from ktrt.ops import Weight
from pretend_device import KIND, PretendMachine
from tiny_models import random_tokens, row_errors

TOKENS, WIDTH = random_tokens(70), 72


@dataclass(frozen=True)
class HyperConnection(Sublayer):
    mix: Weight = None

    @property
    def weights(self):
        return [*super().weights, self.mix]

    def read(self, ops, hidden):
        return self.norm(ops, ops.linear(hidden, self.mix)[0])

    def write(self, ops, hidden, update):
        return ops.add(hidden, ops.concat(update, ops.scale(update, -0.5)), 1.0)


class Beside(Block):
    def __init__(self, moe, dense):
        self.moe, self.dense, self.weights = moe, dense, moe.weights + dense.weights
        self.routed, self.router = moe.routed, moe.router

    def __call__(self, ops, x):
        return ops.add(self.dense(ops, x), self.moe(ops, ops.scale(x, 2.0)), 1.0)


class TwoStreams(Decoder):
    streams = 2

    def embed(self, ops):
        rows = super().embed(ops)
        return ops.concat(rows, ops.scale(rows, 3.0))

    def features(self, ops, hidden):
        return self.norm(ops, ops.linear(hidden, self.sublayers[-1].mix)[0])


def build(config):
    def layer(names, index):
        own, width = names.within("experts", "block_sparse_moe"), config.size("intermediate_size")
        moe = Moe(config, own, width, softmax_router(config, own), activation="gelu")
        dense = Mlp(config, names.within("mlp", "dense"), width, activation="gelu")
        attention = Attention(config, names.within("attention", "self_attn"))
        return Layer(
            *(
                HyperConnection(
                    names.pack,
                    kind,
                    Norm(config, names, f"{kind}_norm", norm, []),
                    block,
                    mix=names.weight(f"{kind}_mix", (WIDTH, 2 * WIDTH), "float", f"{kind}_mix"),
                )
                for kind, norm, block in (
                    ("attention", "input_layernorm", attention),
                    ("experts", "post_attention_layernorm", Beside(moe, dense)),
                )
            )
        )

    return TwoStreams(config, layer)


@pytest.fixture
def two_streams(tmp_path, monkeypatch):
    """Gives its folder, and its logits from Mixtral's modules in transformers."""
    monkeypatch.setitem(FAMILIES, "mixtral", Family(build, "llama"))
    model, noise = tiny_models.build("mixtral", hidden_act="gelu"), torch.Generator().manual_seed(1)
    shapes = dict.fromkeys(["attention_mix", "experts_mix"], (WIDTH, 2 * WIDTH))
    shapes |= dict.fromkeys(["dense.gate_proj.weight", "dense.up_proj.weight"], (100, WIDTH))
    shapes["dense.down_proj.weight"] = WIDTH, 100
    added, hidden = {}, model.model.embed_tokens(torch.tensor([TOKENS]))
    angles = model.model.rotary_emb(hidden, torch.arange(len(TOKENS))[None])
    hidden = torch.cat([hidden, 3 * hidden], 2)
    for index, layer in enumerate(model.model.layers):
        own = {k: (torch.randn(s, generator=noise) / 10).bfloat16() for k, s in shapes.items()}
        added |= {f"model.layers.{index}.{name}": each for name, each in own.items()}
        first, second, gate, up, down = (each.float().T for each in own.values())
        update = layer.self_attn(layer.input_layernorm(hidden @ first), angles, None)[0]
        hidden = hidden + torch.cat([update, -update / 2], 2)
        x = layer.post_attention_layernorm(hidden @ second)
        update = layer.mlp(2 * x) + (torch.nn.functional.gelu(x @ gate) * (x @ up)) @ down
        hidden = hidden + torch.cat([update, -update / 2], 2)
    folder = tiny_models.save(model, tmp_path / "model")
    tiny_models.edit_tensors(folder, lambda tensors: tensors.update(added))
    return folder, model.lm_head(model.model.norm(hidden @ second))[0].detach().numpy()


def test_every_position(two_streams, tmp_path):
    folder, expected = two_streams
    source = open_source(str(folder))
    assert row_errors(source.model(ReferenceOps(source, [TOKENS])).numpy(), expected).max() < 1e-4
    with ktrt.load(
        ktconvert.convert(folder, "bf16", tmp_path / "pack", parity=False), "cpu"
    ) as ours:
        # Only the cache is rounded. In each of two layers, scores of up to 7 magnify its error.
        assert row_errors(ours.logits(TOKENS), expected).max() < 2 * 7 * 2**-11


@pytest.mark.skipif(
    torch.cuda.is_available(), reason="The mock device needs a machine with no GPU."
)
def test_on_two_devices_and_the_cpu(two_streams, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    pack = ktconvert.convert(two_streams[0], "bf16", tmp_path / "pack", parity=False)
    with PretendMachine().installed(), ktrt.load(pack, f"{KIND}:0,{KIND}:1", gpu_experts=2) as ours:
        # Queries and each product's inputs are rounded too, which about doubles the error.
        assert row_errors(ours.logits(TOKENS), two_streams[1]).max() < 2 * 2 * 7 * 2**-11


def test_calibration_and_parity(two_streams, tmp_path, short_parity):
    (text := tmp_path / "text.txt").write_text(" ".join(map(str, random_tokens(300))))
    options = {"calibration": text, "allow_high_perplexity": True}
    pack = ktconvert.convert(two_streams[0], "amxint4", tmp_path / "pack", **options)
    report = json.loads((pack / "parity.json").read_text())
    assert ["perplexity" in finding["message"] for finding in report["findings"]] == [True]
    assert Pack(pack).description.origin["calibration_tokens"]
    for layer in report["layers"]:
        assert sum(layer["expert_tokens"]) == 2 * report["tokens"]
        assert layer["experts_error"] == pytest.approx(layer["experts_expected"], rel=0.5)
