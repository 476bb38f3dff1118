"""Faults planted in the packer, the source reader and the kernels' inputs are each caught."""

import dataclasses
import json

import numpy as np
import pytest

import ktconvert
from ktconvert.sources import Source
from ktformats.writer import PackWriter
from ktrt import _native
from ktrt.backends.native.recorder import NativeOps
from ktrt.models import names
from real_models import SMOLLM
from tiny_models import edit_json

GATE, UP, DOWN = (f"layers.1.experts.{name}" for name in ("gate", "up", "down"))
SQUARE = "layers.1.attention.o"

pytestmark = pytest.mark.usefixtures("short_parity")


def convert(command, target="amxint8", *flags):
    outcome = command(
        "ktconvert", "model", "--to", target, "-o", "pack", "--allow-high-perplexity", *flags
    )
    with open("pack/parity.json") as file:
        return outcome, json.load(file)


def assert_caught(command, outcome, report, tensors):
    first = report["findings"][0]
    assert (outcome.status, report["verdict"], first["layer"]) == (1, "fail", 1)
    assert first["tensor"] in tensors
    assert first["tensor"] in outcome.err.splitlines()[-1]
    assert "--set" in outcome.err.splitlines()[-1]
    refusal = command("ktrt", "serve", "pack", "--port", 0)
    assert refusal.status == 1
    assert first["tensor"] in refusal.err


@pytest.mark.parametrize("target", ["amxint8", "amxint4", "bf16"])
def test_a_sound_pack_does_not_fail(command, source, target):
    outcome, report = convert(command, target)
    assert outcome.status == 0
    # A random model cannot predict text, which is all that there is to say against it.
    assert [finding["tensor"] for finding in report["findings"]] == [None]
    assert [len(layer["expert_errors"]) for layer in report["layers"]] == [6, 6]
    assert sum(report["layers"][0]["expert_tokens"]) == 2 * report["tokens"]
    assert "<svg" in (source.parent / "pack/parity.html").read_text()


def swap_gate_and_up(name, parts, expert):
    return {GATE: UP, UP: GATE}.get(name, name), parts, expert


def exchange_experts(name, parts, expert):
    return name, parts, {2: 5, 5: 2}.get(expert, expert) if name == DOWN else expert


def double_one_scale(name, parts, expert):
    if (name, expert) == (UP, 3):
        parts["scales"][1, 2] *= 2
    return name, parts, expert


def transpose_tiles(name, parts, expert):
    if name == GATE:
        parts["codes"] = parts["codes"].swapaxes(2, 3)
    return name, parts, expert


def flip_one_bit(name, parts, expert):
    if (name, expert) == (DOWN, 4):
        parts["codes"][0, 0, 0, 0, 0] ^= 2
    return name, parts, expert


def spoil_a_scale(name, parts, expert):
    if (name, expert) == (DOWN, 0):
        parts["scales"][0, 0] = 1e3
    return name, parts, expert


@pytest.mark.parametrize(
    ("fault", "target", "tensors"),
    [
        *(
            (fault, target, tensors)
            for fault, tensors in (
                (swap_gate_and_up, [GATE, UP]),
                (exchange_experts, [DOWN]),
                (double_one_scale, [UP]),
                (transpose_tiles, [GATE]),
                (spoil_a_scale, [DOWN]),
            )
            for target in ("amxint8", "amxint4")
        ),
        (flip_one_bit, "amxint8", [DOWN]),
    ],
)
def test_a_fault_in_the_packer(command, source, monkeypatch, fault, target, tensors):
    write = PackWriter.write
    monkeypatch.setattr(
        PackWriter,
        "write",
        lambda self, name, parts, expert, row: write(self, *fault(name, parts, expert), row),
    )
    assert_caught(command, *convert(command, target, "--calibration", "none"), tensors)


@pytest.mark.parametrize("fault", ["swap", "exchange", "scale", "transpose", "byte"])
def test_a_fault_in_the_source_reader(command, source, monkeypatch, fault):
    read = Source.read

    def misread(self, weight, expert=0, rows=slice(None)):
        if fault == "swap" and weight.name in (GATE, UP):
            weight = dataclasses.replace(weight, name=GATE if weight.name == UP else UP)
        if fault == "exchange" and weight.name == DOWN:
            expert = {2: 5, 5: 2}.get(expert, expert)
        values = read(self, weight, expert, rows)
        if fault == "scale" and weight.name == UP:
            values *= 1.01
        if fault == "byte" and (weight.name, expert) == (DOWN, 3):
            values.view(np.uint8)[7, 42] ^= 0x10
        return values.T.copy() if fault == "transpose" and weight.name == SQUARE else values

    monkeypatch.setattr(Source, "read", misread)
    assert_caught(command, *convert(command), [GATE, UP, DOWN, SQUARE])


def test_wrong_tensor_names_in_a_family_show_in_a_real_sources_perplexity(command, monkeypatch):
    weight = names.Names.weight
    swapped = {"gate_proj.weight": "up_proj.weight", "up_proj.weight": "gate_proj.weight"}
    monkeypatch.setattr(
        names.Names,
        "weight",
        lambda self, *given, gguf: weight(self, *(swapped.get(n, n) for n in given)),
    )
    outcome = command("ktconvert", SMOLLM, "--to", "amxint8")
    assert outcome.status == 1
    assert "source's own perplexity" in outcome.err.splitlines()[-1]


def test_a_fault_that_only_the_kernels_show(command, source, monkeypatch):
    """Every stored weight is right, but the kernels are handed the wrong ones."""
    experts = NativeOps.experts

    def crossed(self, x, weights, routing):
        wrong = dataclasses.replace(weights, gate=weights.up, up=weights.gate)
        return experts(self, x, wrong if weights.gate.name == GATE else weights, routing)

    monkeypatch.setattr(NativeOps, "experts", crossed)
    outcome, report = convert(command)
    assert_caught(command, outcome, report, [GATE, UP, DOWN])
    assert "--set 'layers.1.experts.*=bf16'" in outcome.err


def test_an_absurd_source_fails_unless_allowed_and_runs_only_if_forced(command, source):
    assert command("ktconvert", "model", "--to", "amxint8", "-o", "pack").status == 1
    run = ["ktrt", "run", "pack", "--prompt", "hi", "--max-tokens", 1]
    assert "--skip-checks" in command(*run).err
    assert command(*run, "--skip-checks").status == 0
    assert command("ktconvert", "verify", "pack").status == 1


@pytest.mark.parametrize("target", ["amxint8", "amxint4", "bf16"])
@pytest.mark.parametrize("writer", _native.usable_kernels())
def test_a_probe_from_one_instruction_set_passes_on_every_other(
    command, source, monkeypatch, target, writer
):
    monkeypatch.setenv("KTRT_ISA", writer)
    ktconvert.convert(source, target, source.parent / "pack", calibration="none", parity=False)
    for reader in _native.usable_kernels():
        monkeypatch.setenv("KTRT_ISA", reader)
        assert (
            json.loads(command("ktconvert", "verify", "pack", "--json").out)["verified"]["kernels"]
            == reader
        )


@pytest.mark.parametrize(
    ("key", "value", "place"),
    [
        ("attention_multiplier", 0.2, "layer 0"),
        ("rope_parameters", {"rope_theta": 10.0}, "layer 0"),
        ("embedding_multiplier", 3.1, "the embedding"),
        ("logits_scaling", 1.0, "the head"),
    ],
)
def test_the_probe_names_the_stage_where_a_manifest_has_no_checksum(
    command, pack, key, value, place
):
    def as_format_1(manifest):
        del manifest["checksum"]
        manifest.update(version=1, config=manifest["config"] | {key: value})

    edit_json(pack / "manifest.json", as_format_1)
    for arguments in (["ktconvert", "verify", pack], ["ktrt", "serve", pack, "--port", 0]):
        outcome = command(*arguments)
        assert outcome.status == 1
        assert f"fails its probe at {place}" in outcome.err


def test_verify_finds_one_flipped_byte(command, pack):
    with open(pack / "layer-001.safetensors", "r+b") as file:
        file.seek(-3, 2)
        file.write(b"\x55")
    outcome = command("ktconvert", "verify", pack)
    assert outcome.status == 1
    assert DOWN in outcome.err


def test_verify_with_the_source_redoes_the_report(command, refused, source, pack, tiny, tmp_path):
    verify = ["ktconvert", "verify", pack, "--source", source]
    (tmp_path / "mine.txt").write_text("My own text. " * 3)
    mine = json.loads(command(*verify, "--text", "mine.txt", "--report", "out", "--json").out)
    assert (mine["tokens"], mine["text"], mine["verdict"]) == (39, "mine.txt", "warn")
    assert json.loads((tmp_path / "out/parity.json").read_text())["logits"] == mine["logits"]
    assert not (pack / "parity.json").exists()

    assert "KL divergence" in command(*verify, "--allow-high-perplexity").out
    saved = (pack / "parity.json").read_text()
    assert command(*verify).status == 1
    assert (pack / "parity.json").read_text() == saved
    refused(
        ["ktconvert", "verify", pack, "--source", tiny("llama")[1]],
        "hidden_size",
        "num_local_experts",
    )
    refused(["ktconvert", "verify", pack, "--text", "mine.txt"], "--source")
