"""Damaged and unusual GGUF files: one clear message each, quickly, in bounded memory."""

import shutil
import struct
import subprocess
import sys
import tracemalloc

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gguf_files import DOWN, Type, all_weights, refusal, write
from ktconvert.sources import open_source
from ktformats.errors import InputError
from sources.line_limit import line_limit


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return write(tmp_path_factory.mktemp("sound") / "model.gguf")


@pytest.fixture
def model(sound, tmp_path):
    return shutil.copyfile(sound, tmp_path / "model.gguf")


def patch(path, offset, code, *values):
    content = bytearray(path.read_bytes())
    struct.pack_into(f"<{code}", content, offset, *values)
    path.write_bytes(content)


def after(path, name):
    return path.read_bytes().index(name.encode()) + len(name)


def bare(path, key_count, body):
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, key_count) + body)
    return path


def string(text):
    return struct.pack("<Q", len(text)) + text


def test_version_2_and_other_alignments_read_the_same(sound, model, tmp_path):
    expected = all_weights(open_source(str(sound)))
    patch(model, 4, "I", 2)
    wide = write(tmp_path / "wide.gguf", {"general.alignment": 4096})
    assert all_weights(open_source(str(model))) == all_weights(open_source(str(wide))) == expected


def test_notes_of_any_type_are_passed_over(tmp_path):
    notes = {"general.nested": [[1, 2], [3]], "someone.quantized_at": 1.5, "quantize.file": "模型"}
    path = write(tmp_path / "model.gguf", notes)
    path.write_bytes(path.read_bytes().replace("模型".encode(), "a模型".encode()[:6]))
    assert open_source(str(path)).family == "llama"


@pytest.mark.parametrize(
    ("place", "code", "value", "words"),
    [
        (0, "4s", b"ggjt", ["does not start with"]),
        (4, "I", 1, ["version 1"]),
        (4, "I", 4, ["version 4"]),
        (8, "Q", 2**63, ["tensors, and the limit"]),
        (16, "Q", 2**40, ["keys, and the limit"]),
        (24, "Q", 2**60, ["bytes in a string"]),
        (("llama.block_count", 0), "I", 13, ["llama.block_count", "value type 13"]),
        (("tokenizer.ggml.tokens", 8), "Q", 2**50, ["tokenizer.ggml.tokens", "limit"]),
        (("tokenizer.ggml.tokens", 16), "Q", 2**24, ["truncated"]),
        (("tokenizer.ggml.tokens", 24), "B", 0xFF, ["not UTF-8"]),
        (("llama.block_count", -1), "B", 0x1B, ["named 'llama.block_coun\\x1b'"]),
        ((DOWN, 0), "I", 5, [DOWN, "axes"]),
        ((DOWN, 4), "Q", 0, [DOWN, "[16, 0]"]),
        ((DOWN, 12), "Q", 2**64 - 1, [DOWN, "truncated"]),
        ((DOWN, 20), "I", 142, [DOWN, "unknown ggml type 142"]),
        (("blk.0.attn_q.weight", 20), "I", Type.Q4_K, ["attn_q", "Q4_K cannot hold"]),
        ((DOWN, 24), "Q", 32, [DOWN, "overlaps token_embd.weight"]),
        ((DOWN, 24), "Q", 2**62, [DOWN, "truncated"]),
        ((DOWN, 24), "Q", 4, [DOWN, "not aligned to 32"]),
        (("blk.0.attn_v", -1), "c", b"k", ["blk.0.attn_k.weight twice"]),
        (("llama.context_length", -20), "20s", b"general.architecture", ["architecture twice"]),
    ],
)
def test_a_damaged_field(model, place, code, value, words):
    patch(
        model, place if isinstance(place, int) else after(model, place[0]) + place[1], code, value
    )
    refusal(model, model, *words)


@pytest.mark.parametrize("alignment", [0, 48])
def test_a_bad_alignment(tmp_path, alignment):
    path = write(tmp_path / "model.gguf", {"general.alignment": 64})
    patch(path, after(path, "general.alignment") + 4, "I", alignment)
    refusal(path, path, f"general.alignment is {alignment}")


@pytest.mark.parametrize("keep", [0, 3, 20, 1000, 30_000, -1])
def test_a_truncated_file(model, keep):
    model.write_bytes(model.read_bytes()[:keep])
    refusal(model, model, "truncated", "Download it again")


def test_a_file_cut_short_after_opening(model):
    source = open_source(str(model))
    model.write_bytes(model.read_bytes()[:-100])
    with pytest.raises(InputError, match="became shorter"):
        all_weights(source)


def test_big_endian_and_lfs_pointers(model):
    refusal(write(model, endianess=gguf.GGUFEndian.BIG), model, "big-endian")
    model.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 99\n")
    refusal(model, model, "git lfs pull")


@pytest.mark.parametrize(
    ("value", "word"),
    [
        (struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000, "nests arrays"),
        (struct.pack("<IIQ", 9, 9, 2**21), "pass the limit"),
        (struct.pack("<IQ", 8, 2**32), "bytes in a string"),
    ],
    ids=["deep", "many", "long"],
)
def test_a_huge_file_does_not_make_huge_claims_true(tmp_path, value, word):
    path = bare(tmp_path / "model.gguf", 1, string(b"key") + value)
    with path.open("r+b") as file:
        file.truncate(2**36)
    refusal(path, word)


def test_a_header_has_a_limit(tmp_path):
    path = bare(tmp_path / "model.gguf", 3, b"")
    with path.open("r+b") as file:
        for index in range(3):
            file.seek(24 + index * (21 + (30 << 20)))
            file.write(string(b"%d" % index) + struct.pack("<IQ", 8, 30 << 20))
        file.truncate(2**30)
    refusal(path, "limit of 64 MiB")


@pytest.mark.parametrize(
    ("keys", "architecture", "words"),
    [
        ({}, "clip", ["mmproj"]),
        ({"general.type": "adapter"}, "llama", ["LoRA"]),
        ({"general.type": "imatrix"}, "llama", ["importance matrix"]),
        ({}, "mamba", ["'mamba' is not supported", "granitemoe"]),
    ],
)
def test_a_gguf_of_something_else(model, keys, architecture, words):
    refusal(write(model, keys, architecture=architecture), model, *words)


@pytest.fixture(scope="module")
def fields(sound):
    """Where each number and string of the header lies, by the gguf package's reader."""
    open_source(str(sound))  # Its imports must not count towards the limit on lines.
    reader = gguf.GGUFReader(sound)
    places = []
    for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]:
        ends = field.offset + np.cumsum([part.nbytes for part in field.parts])
        places += [(int(e) - p.nbytes, p.nbytes) for e, p in zip(ends, field.parts, strict=True)][
            :9
        ]
    return places, reader.data_offset


EDGES = [0, 1, 2, 3, 7, 8, 9, 12, 30, 255, 2**15, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**63]
NUMBERS = st.sampled_from([*EDGES, 0x7FC00000, 0x7F800000]) | st.integers(0, 2**64 - 1)
MAX_LINES = 500_000  # A sound file takes about 20,000.


@settings(max_examples=500)
@given(st.data())
def test_any_mutation_gives_an_error_or_a_sound_source(sound, fields, data):
    places, header_bytes = fields
    content = bytearray(sound.read_bytes())
    anywhere = st.tuples(st.integers(0, header_bytes), st.just(1))
    for offset, size in data.draw(
        st.lists(st.sampled_from(places) | anywhere, min_size=1, max_size=3)
    ):
        size = min(size, 8)
        content[offset : offset + size] = data.draw(NUMBERS).to_bytes(8, "little")[:size]
    path = sound.with_name("mutated.gguf")
    path.write_bytes(content)

    tracemalloc.start()
    try:
        with line_limit(MAX_LINES):
            source = open_source(str(path))
            for weight in source.model.weights:
                assert source.read(weight).shape == weight.shape
            assert max(source.text.tokenizer.encode("ab <end> 模型")) < source.model.vocab_size
    except InputError as error:
        assert str(path) in str(error)  # noqa: PT017
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 32 << 20


@pytest.fixture
def splits(tmp_path):
    """Four files, of which the first holds no tensor."""
    write(tmp_path / "set" / "model.gguf", split_max_tensors=4, small_first_shard=True)
    return sorted((tmp_path / "set").iterdir())


def test_any_split_or_their_folder_gives_the_whole(sound, splits):
    expected = all_weights(open_source(str(sound)))
    for given_path in [*splits, splits[0].parent]:
        source = open_source(str(given_path))
        assert (all_weights(source), source.files) == (expected, splits)


@pytest.mark.parametrize("lost", [0, 2])
def test_a_missing_split_is_named(splits, lost):
    splits[lost].unlink()
    for given_path in (splits[1], splits[1].parent):
        refusal(given_path, splits[lost].name, "1 of this GGUF's 4 splits")


def test_a_split_from_another_set_is_named(splits, tmp_path):
    extra = {"output.weight": np.zeros((258, 16), np.float32)}
    write(tmp_path / "model.gguf", arrays=extra, split_max_tensors=4, small_first_shard=True)
    shutil.copy(tmp_path / splits[3].name, splits[3])
    refusal(splits[0], splits[3], "another set", "split.tensors.count is 12 where 11")
    shutil.copy(splits[1], splits[2])
    refusal(splits[0], splits[2], "split.no is 1 where 2")
    patch(splits[2], after(splits[2], "split.no") + 4, "H", 2)
    refusal(splits[0], splits[1], splits[2], "token_embd.weight")


def test_a_renamed_split(splits):
    refusal(
        splits[0].rename(splits[0].with_name("blob")), "one of 4 splits", "-00001-of-00004.gguf"
    )


def test_safetensors_do_not_import_the_gguf_package(tiny):
    script = (
        "import sys; from ktconvert.sources import open_source;"
        "open_source(sys.argv[1]); sys.exit('gguf' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tiny("llama")[1]], check=True)
