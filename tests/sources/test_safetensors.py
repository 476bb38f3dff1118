"""Model folders as people have them: wrapped, sharded, linked, edited and cluttered."""

import codecs
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ktconvert
import spec_reader
import tiny_models
from ktconvert.sources import open_source
from ktconvert.sources.metadata import read_model, read_text_setup
from ktconvert.sources.safetensors import open_safetensors
from ktformats.errors import InputError
from quantized_models import FORMATS, edit_arrays, matrix, projections, rewrite
from tiny_models import edit_json

INDEX = "model.safetensors.index.json"


def contents(folder):
    source = open_source(str(folder))
    values = {w.name: source.read(w, w.experts - 1).tobytes() for w in source.model.weights}
    return values, source.family, source.model.config.used, source.text.generation


def shard(folder, names, index=False):
    arrays = load_file(folder / "model.safetensors")
    files = {array: names[number % len(names)] for number, array in enumerate(arrays)}
    for name in names:
        save_file({key: each for key, each in arrays.items() if files[key] == name}, folder / name)
    (folder / "model.safetensors").unlink()
    if index:
        (folder / INDEX).write_text(json.dumps({"weight_map": files}))


def numbered(*numbers, total):
    return [f"model-{number:05}-of-{total:05}.safetensors" for number in numbers]


@pytest.mark.parametrize("target", ["bf16", "amxint8", "amxint4"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_converts_to_each_target(tiny, tmp_path, name, target):
    folder = tmp_path / "model"
    weights = rewrite(tiny("granitemoe")[1], folder, FORMATS[name])
    pack = ktconvert.convert(folder, target, tmp_path / "pack", calibration="none", parity=False)
    for weight in projections(read_model(folder)[1]):
        expected = np.stack([matrix(weights, weight, e) for e in range(weight.experts)])
        found = spec_reader.weights(pack, weight.name).reshape(expected.shape)
        encoding = spec_reader.entry_of(pack, weight.name)["encoding"]
        assert (encoding == "int4-exact") == (target == "amxint4" and "fp8" not in name)
        # Uniform rounding is off by step / √12. With rows that peak within 4 sigma, that is
        # 4 / 127 / √12 for int8; int4's groups peak within 3 sigma, which gives 3 / 7 / √12.
        limit = {"int4-exact": 0, "bf16": 2**-9, "int8": 0.0091, "int4": 0.124}[encoding]
        assert np.linalg.norm(found - expected) <= limit * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["fp8-block", "gptq-reordered"])
def test_a_quantized_source_passes_parity(tiny, tmp_path, name):
    rewrite(tiny("granitemoe")[1], tmp_path / "model", FORMATS[name])
    ktconvert.convert(tmp_path / "model", "amxint8", tmp_path / "pack", allow_high_perplexity=True)


@pytest.mark.parametrize(
    ("body", "head", "types", "outside"),
    [
        ("model.language_model.", "lm_head", ("wrapper", "llama_text"), ["quantization_config"]),
        ("language_model.model.", "language_model.lm_head", ("wrapper", "llama"), ["eos_token_id"]),
        ("model.", "lm_head", ("llama", "unheard_of"), ["tie_word_embeddings"]),
    ],
)
def test_a_text_model_inside_a_wrapper(tiny, tmp_path, body, head, types, outside):
    folder = tmp_path / "model"
    rewrite(tiny("llama")[1], folder, FORMATS["int4"])
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", lambda config: config.update(eos_token_id=7))
    expected = contents(folder)

    def rename(arrays):
        for name in list(arrays):
            arrays[name.replace("model.", body).replace("lm_head", head)] = arrays.pop(name)

    edit_arrays(folder, rename)
    inner = json.loads((folder / "config.json").read_text()) | {"model_type": types[1]}
    outer = {key: inner.pop(key) for key in outside} | {"model_type": types[0], "hidden_size": 1}
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": inner}))
    assert contents(folder) == expected
    assert expected[3]["eos_token_id"] == [7, 256]
    tensor = open_safetensors(folder).tensors["model.norm.weight"]
    assert tensor.name == body + "norm.weight"


def test_a_wrapper_may_tie_the_head_and_is_named_if_unknown(source):
    expected = contents(source)
    inner = json.loads((source / "config.json").read_text())
    outer = {"model_type": "wrapper", "tie_word_embeddings": inner.pop("tie_word_embeddings")}
    (source / "config.json").write_text(json.dumps(outer | {"text_config": inner}))
    assert contents(source) == expected
    edit_json(source / "config.json", lambda c: c["text_config"].update(model_type="mamba"))
    with pytest.raises(InputError, match="'wrapper' is not supported"):
        contents(source)


def test_one_tensor_under_two_names(source):
    edit_arrays(source, lambda a: a.update({"language_model.model.norm.weight": torch.ones(72)}))
    with pytest.raises(InputError, match=r"norm.weight, which stands for the same as"):
        contents(source)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float64, torch.float8_e4m3fn])
def test_a_type_matters_only_in_a_tensor_that_is_needed(source, dtype):
    odd = torch.ones(72).to(dtype)
    edit_arrays(source, lambda arrays: arrays.update({"model.rotary_emb.inv_freq": odd}))
    assert open_source(str(source)).left_out == {"RoPE buffers": 1}
    edit_arrays(source, lambda arrays: arrays.update({"model.norm.weight": odd}))
    with pytest.raises(InputError, match=r"model.norm.weight \((I64|BOOL|F64|F8_E4M3) \[72\]\)"):
        contents(source)


@pytest.mark.parametrize(
    ("names", "index"),
    [
        (numbered(0, 1, 7, total=130), True),
        (numbered(1, 2, 3, total=3), False),
        (numbered(0, 1, 2, total=3), False),
        (["layers.safetensors", "outside.safetensors"], False),
    ],
)
def test_shards_may_part_a_weight_from_its_scales(tiny, tmp_path, names, index):
    folder = tmp_path / "模型 with spaces"
    rewrite(tiny("granitemoe")[1], folder, FORMATS["fp8-block"])
    expected = contents(folder)
    shard(folder, names, index)
    assert contents(folder) == expected


def test_missing_shards_are_named_without_an_index(source):
    shard(source, numbered(1, 3, total=4))
    with pytest.raises(InputError, match="lacks " + ", ".join(numbered(2, 4, total=4))):
        contents(source)


@pytest.mark.parametrize("other", ["consolidated.safetensors", "adapter_model.safetensors"])
def test_other_weights_beside_the_model_are_named_and_not_read(source, capsys, other):
    expected = contents(source)
    shard(source, numbered(1, 2, total=2))
    save_file({"model.norm.weight": torch.ones(72)}, source / other)
    assert contents(source) == expected
    assert other in capsys.readouterr().err


@pytest.mark.parametrize(("index", "named"), [(False, r"model-\*-of-00002"), (True, INDEX)])
def test_two_sets_of_weights(source, tiny, index, named):
    expected = contents(source)
    shard(source, numbered(1, 2, total=2), index)
    shutil.copy(tiny("granitemoe")[1] / "model.safetensors", source)
    with pytest.raises(InputError, match=f"more than one set(?=.*model.safetensors).*{named}"):
        contents(source)
    for name in numbered(1, 2, total=2):
        (source / name).unlink()
    assert contents(source) == expected


def test_an_adapter_alone(source):
    (source / "model.safetensors").rename(source / "adapter_model.safetensors")
    with pytest.raises(InputError, match="but the adapter"):
        contents(source)


def test_links_into_the_cache_of_the_hub(source, tmp_path):
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for path in source.iterdir():
        (snapshot / path.name).symlink_to(f"../../model/{path.name}")
    assert contents(snapshot) == contents(source)
    (source / "generation_config.json").unlink()
    with pytest.raises(InputError, match=r"generation_config.json is missing"):
        contents(snapshot)


def test_files_saved_on_windows_with_whole_numbers_as_floats(source):
    edit_json(source / "generation_config.json", lambda g: g.update(eos_token_id=[2], top_k=20))
    expected = contents(source)
    for path in source.glob("*config.json"):
        text = json.dumps(json.loads(path.read_text(), parse_int=float), indent=1)
        path.write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert repr(contents(source)[1:]) == repr(expected[1:])
    assert expected[3] == {"top_k": 20, "eos_token_id": [2, 256]}


def test_a_template_in_chat_template_json(source):
    (source / "chat_template.jinja").unlink()
    assert read_text_setup(source).template is None
    (source / "chat_template.json").write_text(json.dumps({"chat_template": tiny_models.TEMPLATE}))
    assert read_text_setup(source).template_source == tiny_models.TEMPLATE


def test_an_adapter_beside_the_shards_gets_a_notice(command, source):
    shard(source, ["a.safetensors", "b.safetensors"], index=True)
    (source / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    outcome = command("ktconvert", source, "--to", "amxint8", "--dry-run")
    assert "adapter_config.json) is not applied" in outcome.out
    assert source / "adapter_config.json" not in open_source(str(source)).files
