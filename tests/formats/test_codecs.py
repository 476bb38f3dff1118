"""An encoding is its codec and a line in the table. Nothing else knows it by name."""

import ast
import json
import re
from pathlib import Path

import numpy as np
import pytest

import ktconvert
import ktrt
import tiny_models
from ktconvert.planning.fit import Machine, PlannedPack, Serving
from ktconvert.sources import open_source
from ktformats.codecs import CODECS, Int8
from ktformats.codecs.tiles import Tiles, from_tiles, to_tiles
from ktformats.reader import Pack
from ktformats.sizes import panels_of
from spec_reader import turn
from tiny_models import INT8_PRODUCT, row_errors

ROOT = Path(__file__).parents[2]
GATE = "layers.1.experts.gate"


class Int6(Tiles):
    """Codes in −31…31, as six planes of bits. It has no kernel, so the CPU runs it as int8."""

    encoding, bits = "int6", 6
    settable, wider = True, "int8"
    highest = 31

    def encode(self, weights, errors, native):
        scales = np.abs(weights).max(axis=1) / self.highest
        codes = np.rint(weights / np.maximum(scales, 1e-30)[:, None]) + 32
        tiles = to_tiles(codes.astype(np.uint8))
        planes = np.stack([tiles >> bit & 1 for bit in range(6)], axis=2)
        return {"codes": np.packbits(planes), "scales": scales}

    def unpack(self, parts, expert, rows):
        stored = parts["codes"][expert, panels_of(rows)]
        planes = np.unpackbits(stored).reshape(*stored.shape[:2], 6, -1)
        codes = from_tiles(sum(planes[:, :, bit] << bit for bit in range(6)))
        return codes.view(np.int8) - 32, parts["scales"][expert, panels_of(rows)].ravel()

    def decode(self, parts, expert, rows):
        codes, scales = self.unpack(parts, expert, rows)
        return codes * scales[:, None]

    def steps(self, peaks):
        return peaks / 31

    @property
    def on_cpu(self):
        return Int8.like(self)

    def transcode(self, parts, expert, rows):
        return [self.on_cpu.pack(*self.unpack(parts, expert, rows))]


@pytest.fixture
def convert(tiny, tmp_path, short_parity):
    """Converts with the experts in int6, which is in the table for the length of the test."""
    options = {"overrides": ["*.experts.*=int6"], "allow_high_perplexity": True}
    CODECS.append(Int6)
    yield lambda: ktconvert.convert(tiny("granitemoe")[1], "amxint8", tmp_path / "pack", **options)
    CODECS.remove(Int6)


def test_a_new_encoding_converts_decodes_runs_and_has_parity(convert, tiny):
    (model, folder), pack = tiny("granitemoe"), Pack(convert())
    storage = pack.storage(GATE)
    experts, outputs, inputs = storage.padded_shape
    assert storage.nbytes == experts * outputs * (inputs * 6 // 8 + 4)

    source = open_source(str(folder))
    weights = source.read(next(w for w in source.model.weights if w.name == GATE), 2)
    expected = turn(np.pad(weights, ((0, 0), (0, inputs - weights.shape[1]))), storage.rotation)
    found = storage.codec.decode(pack.parts(GATE), 2, slice(0, len(weights)))[: len(weights)]
    steps = np.abs(expected).max(axis=1, keepdims=True) / 31
    assert (np.abs(found - expected) <= 0.501 * steps).all()
    due = np.sqrt(np.mean(steps**2) / 12 / np.mean(expected**2))  # The error is uniform.

    report = json.loads((pack.path / "parity.json").read_text())
    [entry] = (each for each in report["tensors"] if each["name"] == GATE)
    assert entry["encoding"] == "int6"
    assert [entry["error"], entry["expected"]] == pytest.approx([due, due], rel=0.1)
    assert [finding["tensor"] for finding in report["findings"]] == [None]  # Perplexity.

    tokens = tiny_models.random_tokens(12)
    with ktrt.load(pack.path, "cpu") as loaded:
        errors = row_errors(loaded.logits(tokens), tiny_models.logits(model, tokens))
    # Two layers have three such products each, and 14 of int8 with the head.
    assert np.median(errors) < 1.5 * np.sqrt(6 * due**2 + 14 * INT8_PRODUCT**2)
    planned = PlannedPack({name: pack.storage(name) for name in pack.manifest.tensors}, pack.nbytes)
    served = Serving(source.model, planned, Machine(1 << 34, 2, 1 << 34))
    assert "GPU kernels do not read it" in served.gpu_refusal


def test_a_new_encoding_is_held_to_the_error_that_it_claims(convert, monkeypatch):
    monkeypatch.setattr(Int6, "highest", 7)
    with pytest.raises(ktrt.CheckError, match=r"layers\.0\.experts\.\w+=int8"):
        convert()


def interpretations(text):
    """The lines that compare, cut up or look up an encoding's name."""
    names = {codec.encoding for codec in CODECS}
    # These three also name the types of scales and of the KV cache.
    unambiguous = names - {"int8", "bf16", "f32"}

    def is_name(node):
        return isinstance(node, ast.Attribute) and node.attr in ("encoding", "dense", "expert")

    def interprets(node):
        match node:
            case ast.Compare(left=left, comparators=others):
                texts = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
                sides = [ast.unparse(side) for side in (left, *others)]
                return (
                    any(side.endswith(".encoding") for side in sides)
                    or texts & unambiguous
                    or (texts & names and ("encoding" in sides or is_name(left)))
                )
            case ast.Attribute(value=ast.Name(id="encoding"), attr=method):
                return method.endswith(("with", "fix", "split", "partition", "replace"))
            case ast.Attribute(value=inner) | ast.Match(subject=inner):
                return ast.unparse(inner).endswith(".encoding")
            case ast.Subscript(value=inner, slice=index):
                return any(ast.unparse(each).endswith(".encoding") for each in (inner, index))
        return False

    return [node.lineno for node in ast.walk(ast.parse(text)) if interprets(node)]


@pytest.mark.parametrize(
    "line",
    [
        'bits = 8 if storage.encoding.startswith("int8") else 4',
        'storage.encoding == "bf16"',
        "storage.encoding in NARROW",
        'kind in ("int4-exact", "other")',
        'encoding == "int8"',
        'target.expert != "bf16"',
        'encoding.removesuffix("-grouped")',
        "storage.encoding[:4]",
        "BITS[storage.encoding]",
        "match storage.encoding:\n case _: pass",
    ],
)
def test_each_way_of_interpreting_a_name_is_noticed(line):
    assert interpretations(line)


def sources_outside_the_codecs(pattern, *folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob(pattern))
    return {str(p.relative_to(ROOT)): p.read_text() for p in paths if p.parent.name != "codecs"}


def test_only_the_codecs_interpret_a_name():
    texts = sources_outside_the_codecs("*.py", "formats", "ktconvert", "ktrt")
    found = {name: lines for name, text in texts.items() if (lines := interpretations(text))}
    assert list(found) == ["formats/ktformats/storage.py"], found  # It looks in the table.


def test_only_the_native_codecs_name_an_integer_encoding():
    folders = (f"native/{name}" for name in ("bindings", "kernels", "ops", "quantize", "runtime"))
    texts = sources_outside_the_codecs("*.[ch]*", *folders)
    naming = [name for name, text in texts.items() if re.search(r"\bk(Int[48]|Exact)\b", text)]
    # The first has the enum, and the second writes an int8 matrix of its own.
    assert naming == ["native/kernels/kernels.h", "native/ops/latent_expanded.cpp"]


def test_only_planning_names_the_layout_of_ktransformers():
    texts = sources_outside_the_codecs("*.py", "formats", "ktconvert", "ktrt")
    assert {name for name, text in texts.items() if '"kt"' in text} == {
        "ktconvert/planning/encodings.py",
        "ktconvert/targets.py",
    }
