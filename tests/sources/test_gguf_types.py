"""Every ggml type, against the gguf package or the layout in ggml-common.h."""

import struct

import gguf
import numpy as np
import pytest

from gguf_files import DOWN, Type, write
from ktconvert.sources import open_source
from ktconvert.sources.gguf import blocks
from ktconvert.sources.source import DamagedTensorError
from ktformats.storage import Grouping

SHAPE = (16, 512)
PLAIN = {"F64": "d", "I8": "b", "I16": "h", "I32": "i", "I64": "q"}
# Each gives one block's bytes and its weights.
BY_LAYOUT = {
    "Q8_1": lambda d, q: (struct.pack("<2e32b", d, d * sum(q[:32]), *q[:32]), d * q[:32]),
    "Q8_K": lambda d, q: (struct.pack("<f256b16h", d, *q, *q.reshape(16, 16).sum(1)), d * q),
    "Q1_0": lambda d, q: (
        struct.pack("<e", d) + sum(1 << i for i in range(128) if q[i] > 0).to_bytes(16, "little"),
        np.where(q[:128] > 0, d, -d),
    ),
}


def random_tensor(kind):
    """Its bytes and its weights. Random bytes reach every code, which real weights may not."""
    noise, (weights, size) = np.random.default_rng(kind), gguf.GGML_QUANT_SIZES[kind]
    count = SHAPE[0] * SHAPE[1] // weights
    if kind.name in PLAIN:
        values = noise.integers(-100, 100, count).tolist()
        return np.frombuffer(struct.pack(f"<{count}{PLAIN[kind.name]}", *values), "u1"), values
    if kind.name in BY_LAYOUT:
        made = [
            BY_LAYOUT[kind.name](noise.integers(1, 99) / 64, noise.integers(-127, 128, 256))
            for _ in range(count)
        ]
        data, values = zip(*made, strict=True)
        return np.frombuffer(b"".join(data), "u1"), values
    data = noise.integers(256, size=(2 * count, size), dtype=np.uint8)
    if kind.name == "NVFP4":  # Other bytes are no scales, though the package reads them.
        data[:, :4] %= 0x7F
    with np.errstate(all="ignore"):
        values = gguf.quants.dequantize(data, kind)
    finite = (np.abs(values) < 1e20).all(axis=1)
    return data[finite][:count], values[finite][:count]


def open_with(tmp_path, kind, data):
    source = open_source(str(write(tmp_path / "model.gguf", arrays={DOWN: (data, kind, SHAPE)})))
    return source, next(w for w in source.model.weights if w.name.endswith("down"))


def bits(values):
    return np.asarray(values, np.float32).reshape(-1, SHAPE[1]).view(np.uint32)


@pytest.mark.parametrize("kind", Type, ids=lambda kind: kind.name)
def test_each_type_is_decoded_exactly(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(blocks, "_RUN_WEIGHTS", 768)  # Runs that end inside rows.
    data, expected = random_tensor(kind)
    source, down = open_with(tmp_path, kind, data)
    assert source.kind(down) == kind.name
    assert source.stored_bytes(down) == data.nbytes
    assert source.read(down).dtype == np.float32
    assert np.array_equal(bits(source.read(down)), bits(expected))
    assert np.array_equal(bits(source.read(down, 0, slice(3, 8))), bits(expected)[3:8])


@pytest.mark.parametrize(
    ("name", "code_bits", "grouping"),
    [
        ("Q4_K", 4.5, Grouping(256, "f16", "two-level")),
        ("Q4_0", 4.5, Grouping(32, "f16", "centre")),
        ("Q4_1", 5, Grouping(32, "f16", "minimum")),
        ("IQ4_NL", 4.5, None),
        ("Q6_K", 6.5625, None),
        ("BF16", None, None),
    ],
)
def test_the_codes_that_carry_over(tmp_path, name, code_bits, grouping):
    data, expected = random_tensor(Type[name])
    source, down = open_with(tmp_path, Type[name], data)
    storage = source.exact_storage(down)
    assert (source.code_bits(down), storage and storage.grouping) == (code_bits, grouping)
    for rows in [slice(None), slice(5, 6)] if grouping else []:
        codes = source.read_codes(down, 0, rows)
        assert np.array_equal(bits(codes.decode(grouping)), bits(expected)[rows])
        assert np.array_equal(bits(source.read_again(down, 0, rows)), bits(expected)[rows])
        types = {field: grouping.record[field].base for field in grouping.record.names}
        assert {field: values.dtype for field, values in codes.fields.items()} == types


@pytest.mark.parametrize("name", ["MXFP4", "NVFP4", "IQ4_NL", "IQ4_XS"])
def test_codes_that_index_a_table_carry_over(tmp_path, name):
    data, expected = random_tensor(Type[name])
    source, down = open_with(tmp_path, Type[name], data)
    assert source.exact_storage(down).encoding == name.lower().replace("_", "-")
    for rows in slice(None), slice(5, 6):
        assert np.array_equal(source.read_again(down, 0, rows), bits(expected).view("f4")[rows])


@pytest.mark.parametrize(
    ("name", "block", "byte"),
    [
        ("Q4_K", 5, 0xFF),
        ("IQ4_XS", 5, 0xFF),
        ("MXFP4", 40, 0xFF),
        ("NVFP4", 20, 0x7F),
        ("NVFP4", 20, 0x88),
    ],
)
def test_a_scale_that_is_not_a_number_is_named(tmp_path, name, block, byte):
    data, _ = random_tensor(Type[name])
    data[block, :2] = byte
    source, down = open_with(tmp_path, Type[name], data)
    for read in (source.read, source.read_codes):
        with pytest.raises(DamagedTensorError, match=rf"{DOWN} holds nan at \[2, 256\]"):
            read(down, 0, slice(None))
