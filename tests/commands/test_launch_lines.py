"""The lines that KTransformers and SGLang users bring, on tiny models."""

import json
import shlex
import shutil

import pytest
import torch
from gguf import GGMLQuantizationType
from safetensors.torch import save_file

import llama_cpp
import tiny_models
from gguf_files import rounded_copy
from ktrt import loading, server
from ktrt.engine.speculation.mtp import MtpDrafter
from quantized_models import EXPERTS, FORMATS, FP4_FORMATS, rewrite

COMMON = """--kt-cpuinfer 2000 --kt-threadpool-count 2 --kt-num-gpu-experts 30
    --kt-gpu-prefill-token-threshold 400 --served-model-name Coder --mem-fraction-static 0.94
    --max-running-requests 10 --chunked-prefill-size 4096 --max-total-tokens 20000
    --tensor-parallel-size 1 --attention-backend flashinfer --trust-remote-code --enable-mixed-chunk
    --enable-p2p-check --disable-shared-experts-fusion"""


@pytest.fixture
def launch(command, quick_cache, monkeypatch, tmp_path):
    """Serves one reply. Returns the notices, the model's name and runner, and the encodings."""
    served = []

    def answer(model, *_, **__):
        served.append((model.name, model._pipeline.engine.runner, list(model.generate("a", 2))))

    monkeypatch.setattr(server, "serve", answer)

    def run(line, mlp="experts"):
        outcome = command("ktrt", "serve", *shlex.split(line), "--port", 0, "--cache-dir", "cache")
        assert outcome.status == 0, outcome.err
        [manifest] = tmp_path.glob("cache/*/manifest.json")
        tensors = json.loads(manifest.read_text())["tensors"]
        encodings = [tensors[f"layers.1.{n}"]["encoding"] for n in (f"{mlp}.up", "attention.o")]
        return outcome.err.splitlines(), *served[-1][:2], encodings

    return run


def with_gguf(kind, folder):
    model = tiny_models.build(kind, hidden_size=96, **{"v_head_dim": 16} if "v32" in kind else {})
    original = tiny_models.save(model, folder / "hf")
    (folder / "gguf").mkdir()
    rounded_copy(
        llama_cpp.convert(original), folder / "gguf/m.gguf", lambda _: GGMLQuantizationType.Q4_0
    )


def test_experts_from_a_gguf_and_the_rest_from_the_original(launch, tmp_path):
    with_gguf("qwen3_next", tmp_path)
    notices, name, runner, encodings = launch(
        f"--model hf --kt-weight-path gguf --kt-method LLAMAFILE {COMMON}"
    )
    assert (name, encodings) == ("Coder", ["int4-exact", "int8"])
    assert runner.capacity[:3] == (313, 10 + 15, 4096)  # DeltaNet has a slot for each draft.
    for word in ("--kt-threadpool-count", "--attention-backend", "--trust-remote-code", "not 2000"):
        assert sum(word in line for line in notices) == 1


def test_all_from_the_gguf_where_the_model_has_no_weights(launch, tmp_path):
    with_gguf("deepseek_v32", tmp_path)
    (tmp_path / "hf/model.safetensors").unlink()
    parsers = "--tool-call-parser deepseekv32 --reasoning-parser deepseek-v3"
    line = f"--model hf --kt-weight-path gguf --kt-method LLAMAFILE {COMMON} {parsers}"
    assert launch(line)[3] == ["int4-exact", "int4-exact"]


@pytest.mark.parametrize(
    ("form", "method", "experts", "word"),
    [
        ("int4", "RAWINT4", "int4-exact", "0 GPUs, not the 8"),
        ("mxfp4-deepseek", "MXFP4", "mxfp4", "0 GPUs, not the 8"),
        ("fp8-block", "FP8", "int8", "amxint8"),
    ],
)
def test_one_folder_as_both(launch, tmp_path, form, method, experts, word):
    sizes = {"hidden_size": 96, "moe_intermediate_size": 64, "intermediate_size": 64}
    original = tiny_models.save(tiny_models.build("deepseek_v3", **sizes), tmp_path / "original")
    rewrite(original, tmp_path / "hf", (FORMATS | FP4_FORMATS)[form], EXPERTS)
    line = f"--model hf --kt-weight-path ./hf/ --kt-method {method} --tensor-parallel-size 8"
    notices, _, _, encodings = launch(f"{line} --device auto")
    assert encodings == [experts, "int8"]
    assert any(word in line for line in notices)


def test_glm_ocr_with_nextn(launch, tiny, tmp_path, monkeypatch):
    shutil.copytree(tiny("glm_ocr+mtp")[1], tmp_path / "hf")
    planned, planner = [], loading.Planner
    monkeypatch.setattr(loading, "Planner", lambda *given: planned.append(given) or planner(*given))
    line = "--model-path hf --speculative-algorithm NEXTN --speculative-num-steps 2"
    notices = launch(f"{line} --speculative-eagle-topk 1 --speculative-num-draft-tokens 3", "mlp")[
        0
    ]
    assert [(type(drafter), most) for drafter, most in planned] == [(MtpDrafter, 2)]
    assert not any("speculative" in line for line in notices)


def test_what_cannot_be_launched(refused, command, source, tiny, tmp_path):
    packed = shutil.copytree(source, tmp_path / "packed")
    save_file({"blk.0.ffn_up_exps.0.numa.0.weight": torch.zeros(4)}, packed / "model.safetensors")
    serve = ["ktrt", "serve", "--port", 0]
    arguments = [*serve, "--model", "model", "--kt-weight-path", "packed", "--kt-method", "AMXINT4"]
    refused(arguments, "kt-kernel's own format", "ktconvert model --to amxint4")
    refused(serve, "Give a MODEL")
    refused([*serve, "model", "--model", "model"], "Give the model once")
    refused([*serve, "model", "--lora-paths", "x"], "--lora-paths")
    other = ["--experts-from", tiny("mixtral")[1]]
    refused(["ktconvert", "model", "--to", "amxint8", *other], "num_local_experts")


def test_the_model_gives_what_a_gguf_of_its_experts_omits(launch, tmp_path):
    def as_older(keys, arrays):
        """Of before llama.cpp knew of expert groups, or of DeepSeek-V3.2's indexers."""
        for key in [key for key in keys if "expert_group" in key or "indexer" in key]:
            del keys[key]
        for key in [key for key in keys if key.startswith("deepseek32.")]:
            keys[key.replace("deepseek32", "deepseek2")] = keys.pop(key)
        for name in [name for name in arrays if ".indexer." in name]:
            del arrays[name]
        keys |= {"general.architecture": "deepseek2", "tokenizer.ggml.pre": "unknown"}

    with_gguf("deepseek_v32", tmp_path)
    rounded = llama_cpp.convert(tmp_path / "hf"), tmp_path / "gguf/m.gguf"
    rounded_copy(*rounded, lambda _: GGMLQuantizationType.Q4_0, as_older)
    line = "--model hf --kt-weight-path gguf --kt-method LLAMAFILE"
    assert launch(line)[3] == ["int4-exact", "int8"]
