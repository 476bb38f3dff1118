"""Quantizes granite to block FP8 and to int4 in groups of 32, and converts each copy.

    python scripts/bench_rounded.py --out FOLDER

The tests' writer makes each copy and decodes it by itself. transformers runs those decoded weights
in float32, and the pack's KL divergence is from that.
"""

import shutil
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import transformers
from bench_kl import CHUNK, log_softmax, prose_option
from harness import Benchmark, from_tests, out_option, table

import ktconvert
import ktrt
from ktconvert.sources import open_source

GRANITE = from_tests("real_models").GRANITE


@click.command(cls=Benchmark, help=__doc__)
@out_option
@prose_option
def main(out: Path, prose: Path) -> None:
    writer = from_tests("quantized_models")
    original = open_source(GRANITE)
    tokens = original.text.tokenizer.encode(prose.read_text())[: 2 * CHUNK]
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    model.requires_grad_(False)

    row = table("Conversion", "Weights read differently", "KL")
    for form, target in (("fp8-block", "amxint8"), ("int4", "amxint4")):
        decoded = writer.rewrite(original.location.path, out / form, writer.FORMATS[form])
        source, differing = open_source(str(out / form)), 0
        for ours, theirs in zip(source.model.layers, model.model.layers, strict=True):
            experts = theirs.block_sparse_moe.experts
            places = {
                name: getattr(theirs.self_attn, f"{name}_proj").weight[None] for name in "qkvo"
            }
            places |= dict(zip(("gate", "up"), experts.gate_up_proj.chunk(2, 1), strict=True))
            places["down"] = experts.down_proj
            for weight in ours.weights:
                for expert, place in enumerate(places.get(weight.name.rpartition(".")[2], ())):
                    place.copy_(torch.as_tensor(writer.matrix(decoded, weight, expert)))
                    differing += int((place.numpy() != source.read(weight, expert)).sum())
        expected = log_softmax(model(torch.tensor([tokens])).logits[0].numpy())
        pack = ktconvert.convert(out / form, target, out / "pack", parity=False, force=True)
        with ktrt.load(pack, device="cpu") as loaded:
            found = log_softmax(loaded.logits(tokens))
        divergence = (np.exp(expected) * (expected - found)).sum(axis=1).mean()
        row(f"{form} to {target}", differing, f"{divergence:.4f}")
        shutil.rmtree(out / form)


if __name__ == "__main__":
    main()
