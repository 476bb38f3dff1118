"""Any change to a header, index or quantization config gives an InputError or a sound source."""

import json
import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny_models
from ktconvert.sources import open_source
from ktformats.errors import InputError
from quantized_models import FORMATS, projections, rewrite
from sources.line_limit import line_limit

INDEX, SHARD = "model.safetensors.index.json", "model.safetensors"
SIZES = {"U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1, "BOOL": 1, "F16": 2}
SIZES |= {"BF16": 2, "I16": 2, "I32": 4, "U32": 4, "F32": 4, "I64": 8, "F64": 8}
KEYS = ["format", "dynamic", "weight_block_size", "block_structure", "sparsity_config", "weights"]
ENDINGS = ["weight", "weight_scale", "weight_packed", "weight_zero_point", "weight_g_idx", "bias"]
ENDINGS += ["weight_shape", "qweight", "qzeros", "scales", "g_idx", "input_scale", "{expert}"]
WORDS = [*SIZES, "fp8", "awq", "gptq", "compressed-tensors", "float", "block", "channel", "tensor"]
WORDS += ["", ".", "config.json", "../model.safetensors", "x" * 5000, "\ud800", "²x1", "8x8"]
NUMBERS = [-1, 0, 1, 2, 4, 8, 16, 32, 33, 64, 72, 2**24, 2**31, 2**70, 4.0, 0.5, math.inf, math.nan]
SCALARS = st.sampled_from([None, True, False]) | st.sampled_from(NUMBERS) | st.sampled_from(WORDS)
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(st.sampled_from(KEYS), SCALARS)
MAX_LINES = 500_000  # A sound folder takes under 40,000.


def mutate_anywhere(data, node):
    key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
    if isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 5)):
        mutate_anywhere(data, node[key])
    elif (action := data.draw(st.integers(0, 5))) == 0:
        del node[key]
    elif action == 1 and isinstance(node, dict):
        node[data.draw(st.sampled_from(KEYS))] = data.draw(VALUES)
    else:
        node[key] = data.draw(VALUES)


def reinterpret(data, header, index):
    """Keeps the container valid, so that the change reaches the readers of tensors."""
    name = data.draw(st.sampled_from([name for name in header if "self_attn" in name]))
    entry = header[name]
    nbytes = entry["data_offsets"][1] - entry["data_offsets"][0]
    if (action := data.draw(st.integers(0, 2))) == 0:
        other = f"{name.rpartition('.')[0]}.{data.draw(st.sampled_from(ENDINGS))}"
        header[other], index[other] = header.pop(name), index.pop(name)
        return
    if action == 1:
        entry["dtype"] = data.draw(st.sampled_from([t for t in SIZES if nbytes % SIZES[t] == 0]))
    count, shape = nbytes // SIZES[entry["dtype"]], entry["shape"]
    shapes = [shape, shape[::-1], [count], [count, 1], [1, count], [1, *shape], [*shape, 1], []]
    entry["shape"] = data.draw(st.sampled_from([s for s in shapes if math.prod(s) == count]))


def assert_sound(source):
    for weight in projections(source.model):
        values = source.read(weight)
        assert (values.shape, values.dtype) == (weight.shape, np.float32)
        assert np.array_equal(values, source.read_again(weight, 0, slice(None)))
        if storage := source.exact_storage(weight):
            codes = source.read_codes(weight, 0, slice(None))
            assert np.array_equal(codes.decode(storage.grouping), values[:, codes.order])


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    model = tiny_models.build("llama3", num_hidden_layers=1, attention_bias=False)
    return tiny_models.save(model, tmp_path_factory.mktemp("small"))


@pytest.mark.parametrize("name", FORMATS)
def test_mutated_files(small, tmp_path, name):
    folder = tmp_path / "model"
    rewrite(small, folder, FORMATS[name])
    content, config_text = (folder / SHARD).read_bytes(), (folder / "config.json").read_text()
    end = 8 + int.from_bytes(content[:8], "little")
    assert_sound(open_source(str(folder)))

    @settings(max_examples=50)
    @given(st.data(), st.sampled_from(["header", "arrays", "arrays", "index", "config", "config"]))
    def check(data, where):
        header, config = json.loads(content[8:end]), json.loads(config_text)
        del header["__metadata__"]
        index = {"weight_map": dict.fromkeys(header, SHARD)}
        if where == "arrays":
            reinterpret(data, header, index["weight_map"])
        else:
            nodes = {"header": header, "index": index, "config": config["quantization_config"]}
            mutate_anywhere(data, nodes[where])
        text = json.dumps(header).encode()
        (folder / SHARD).write_bytes(len(text).to_bytes(8, "little") + text + content[end:])
        (folder / INDEX).write_text(json.dumps(index))
        (folder / "config.json").write_text(json.dumps(config))

        refusal = None
        tracemalloc.start()
        try:
            with line_limit(MAX_LINES):
                assert_sound(open_source(str(folder)))
        except InputError as error:
            refusal = str(error)
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert refusal is None or str(folder) in refusal
        assert peak < 20 << 20

    check()
