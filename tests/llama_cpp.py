"""GGUFs from llama.cpp's own converter, which `scripts/setup dev` fetches.

It runs in a worker process, because it brings its own version of the gguf package.
"""

import atexit
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

FOLDER = Path(sys.prefix) / "llama.cpp"


@functools.cache
def convert(folder, *options):
    """A shared F32 GGUF of a model's folder; with splits, the first. Do not change it."""
    import released_spelling  # The worker runs this file too, and cannot import from its folder.

    worker, scratch = _start()
    output = Path(tempfile.mkdtemp(dir=scratch))
    source = released_spelling.copy(folder, Path(tempfile.mkdtemp(dir=scratch)) / folder.name)
    arguments = [str(source), "--outtype", "f32", "--outfile", str(output / "model.gguf"), *options]
    if _lacks_the_mtp_layer(folder):
        arguments.append("--no-mtp")
    print(json.dumps([arguments, str(output / "log")]), file=worker.stdin, flush=True)
    status = worker.stdout.readline()
    assert status, "The converter's worker has stopped."
    log = (output / "log").read_text()
    (output / "log").unlink()
    assert status == "0\n", log[-3000:]
    return min(output.glob("*.gguf"))


def _lacks_the_mtp_layer(folder):
    """The converter expects one of these families, and transformers builds them without."""
    family = json.loads((folder / "config.json").read_text())["model_type"]
    return family.startswith(("qwen3_next", "qwen3_5", "qwen4")) and not any(
        b'"mtp.' in shard.read_bytes() for shard in folder.glob("*.safetensors")
    )


@functools.cache
def _start():
    assert (FOLDER / "convert_hf_to_gguf.py").exists(), "Run `scripts/setup dev` first."
    scratch = tempfile.mkdtemp(prefix="ggufs-")
    worker = subprocess.Popen(
        [sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    atexit.register(shutil.rmtree, scratch)
    atexit.register(worker.communicate)
    return worker, scratch


def _serve():
    """Imports once, and forks for each model, since the converter keeps options in its classes."""
    sys.path[:0] = [str(FOLDER), str(FOLDER / "gguf-py")]
    import convert_hf_to_gguf
    from conversion.base import TextModel

    # Slow to import, and each model needs them.
    from transformers import AutoTokenizer, LlamaConfig, TokenizersBackend  # noqa: F401

    prepare = TextModel.prepare_metadata

    def prepare_with_any_tokenizer(model, vocab_only):
        # The converter knows tokenizers by a hash, and some families by their special tokens.
        if (
            model.hparams["vocab_size"] < 1000
            and not (model.dir_model / "tokenizer.model").exists()
        ):
            model.get_vocab_base_pre = lambda _: "gpt-2"
            model.set_vocab = model._set_vocab_gpt2
        prepare(model, vocab_only)

    TextModel.prepare_metadata = prepare_with_any_tokenizer
    _keep_gemma_rows()
    _keep_qwen4_indexers()
    _accept_float_deepseek_v4()
    for line in sys.stdin:
        sys.argv[1:], log = json.loads(line)
        if (child := os.fork()) == 0:
            os._exit(_run_logged(convert_hf_to_gguf.main, log))
        print(os.waitpid(child, 0)[1], flush=True)


def _keep_gemma_rows():
    """The converter cuts the embedding to the tokenizer's size, but pads a tiny vocabulary."""
    from conversion.gemma import Gemma3Model

    modify = Gemma3Model.modify_tensors

    def modify_all_but_the_embedding(model, values, name, layer):
        if "embed_tokens.weight" in name:
            return [(model.map_tensor_name(name), values)]
        return modify(model, values, name, layer)

    Gemma3Model.modify_tensors = modify_all_but_the_embedding


def _keep_qwen4_indexers():
    """transformers 5 renames the indexed layers, which the converter would then write as dense."""
    from conversion.qwen4exp import Qwen4ExpTextModel

    write = Qwen4ExpTextModel.set_gguf_parameters

    def write_with_released_names(model):
        kinds = model.hparams["layer_types"]
        model.hparams["layer_types"] = [kind.replace("indexed", "full") for kind in kinds]
        write(model)

    Qwen4ExpTextModel.set_gguf_parameters = write_with_released_names


def _accept_float_deepseek_v4():
    """The converter expects MXFP4 experts of it, and would keep the other matrices in BF16."""
    import gguf
    import torch
    from conversion.base import LazyTorchTensor
    from conversion.deepseek import DeepseekV4Model

    write_mxfp4 = DeepseekV4Model._write_mxfp4_expert_tensor

    def write_experts(model, layer, matrix, kind):
        count = model.hparams["n_routed_experts"]
        stems = [f"layers.{layer}.ffn.experts.{i}.{matrix}" for i in range(count)]
        if f"{stems[0]}.scale" in model.model_tensors:
            return write_mxfp4(model, layer, matrix, kind)
        names = [f"{stem}.weight" for stem in stems]
        values = torch.stack([LazyTorchTensor.to_eager(model.model_tensors[n]()) for n in names])
        model.gguf_writer.add_tensor(model.format_tensor_name(kind, layer), values.float().numpy())
        return names

    DeepseekV4Model._write_mxfp4_expert_tensor = write_experts
    DeepseekV4Model.tensor_force_quant = lambda *_: gguf.GGMLQuantizationType.F32


def _run_logged(main, log):
    with open(log, "w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    try:
        main()
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    _serve()
