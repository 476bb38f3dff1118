"""The flags of SGLang's and KTransformers' launch lines, in the terms of `ktrt serve`."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ktformats.errors import InputError
from ktrt.console import notice

_COUNT = click.IntRange(0)
# Each gives our option of that name, unless that is given itself.
_RENAMED = {
    "threads": (click.IntRange(1), "--kt-cpuinfer"),
    "gpu_prefill_threshold": (click.IntRange(0, 16383), "--kt-gpu-prefill-token-threshold"),
    "max_model_len": (click.IntRange(1), "--context-length"),
    "gpu_memory_share": (click.FloatRange(0.05, 1), "--mem-fraction-static"),
}
# The reason why each has no meaning here. A trailing = marks one that takes a value.
_WITHOUT_MEANING = {
    "the NUMA nodes are found, and each gets its share": "--kt-threadpool-count= --kt-numa-nodes=",
    "ktrt has one set of kernels": (
        "--attention-backend= --fp8-gemm-backend= --moe-runner-backend= --sampling-backend= "
        "--grammar-backend= --disable-shared-experts-fusion --disable-cuda-graph --dtype= "
        "--cuda-graph-max-bs= --page-size= --quantization="
    ),
    "code in a checkpoint is never run": "--trust-remote-code",
    "prefill and decode always share a step": "--enable-mixed-chunk",
    "GPUs exchange only a hidden state": "--enable-p2p-check --disable-custom-all-reduce",
    "the format is chosen from the chat template": "--tool-call-parser= --reasoning-parser=",
    "/metrics is always on": "--enable-metrics",
    "a long step is no fault": "--watchdog-timeout=",
    "experts are placed once, by the pack's routing counts": (
        "--kt-enable-dynamic-expert-update --kt-expert-placement-strategy="
    ),
    "no expert is deferred": "--kt-max-deferred-experts-per-token=",
}
# With no draft model of its own, SGLang's EAGLE uses the MTP layer too.
_DRAFTERS = {"EAGLE": "mtp", "NEXTN": "mtp", "NGRAM": "ngram"}
_TARGETS = {
    "AMXINT4": "amxint4",
    "AMXINT8": "amxint8",
    "BF16": "bf16",
    "FP8": "amxint8",
    "FP8_PERCHANNEL": "amxint8",
    "MXFP8": "amxint8",
    # From these, amxint4 keeps the codes.
    "GPTQ_INT4": "amxint4",
    "LLAMAFILE": "auto",
    "MXFP4": "amxint4",
    "NVFP4": "amxint4",
    "RAWINT4": "amxint4",
}


def options() -> list[Callable[[Any], Any]]:
    """Declares the flags, all hidden. `translate` takes their values out again."""
    declared = [
        click.option(flag, f"their_{name}", type=kind, hidden=True)
        for name, (kind, flag) in _RENAMED.items()
    ]
    declared += [
        click.option("--model", "--model-path", "their_model", hidden=True),
        click.option("--kt-weight-path", hidden=True),
        click.option("--kt-method", type=click.Choice(list(_TARGETS), False), hidden=True),
        click.option("--kt-num-gpu-experts", type=_COUNT, hidden=True),
        click.option("--tensor-parallel-size", "--tp-size", "--tp", type=_COUNT, hidden=True),
        click.option("--disable-radix-cache", is_flag=True, hidden=True),
        click.option(
            "--speculative-algorithm", type=click.Choice(list(_DRAFTERS), False), hidden=True
        ),
        click.option("--speculative-num-steps", type=click.IntRange(1, 63), hidden=True),
        click.option("--speculative-eagle-topk", type=click.IntRange(1), hidden=True),
        click.option("--speculative-num-draft-tokens", type=click.IntRange(2, 64), hidden=True),
    ]
    for reason, flags in _WITHOUT_MEANING.items():
        declared += [_noticed(flag, reason) for flag in flags.split()]
    return declared


def translate(given: dict[str, Any]) -> dict[str, Any]:
    """Returns our own options, with `experts_from` for the source of the routed experts."""
    ours = dict(given)
    for name in _RENAMED:
        theirs = ours.pop(f"their_{name}")
        ours[name] = ours[name] or theirs or None
    model, named, weights = ours.pop("model"), ours.pop("their_model"), ours.pop("kt_weight_path")
    if not (model or named or weights):
        raise click.UsageError("Give a MODEL: a pack, a folder, a GGUF or a Hugging Face id.")
    if model and named:
        raise click.UsageError("Give the model once: as MODEL, or with --model.")
    model = model or named or weights
    if method := ours.pop("kt_method"):
        ours["target"] = ours["target"] or _TARGETS[method]
        if "FP8" in method:
            notice(f"--kt-method {method} becomes amxint8: CPUs multiply int8, and not FP8.")
    if weights and Path(weights).resolve() != Path(model).resolve():
        _refuse_kt_kernel_files(Path(weights), model, ours["target"])
        has_weights = not Path(model).is_dir() or any(Path(model).glob("*.safetensors"))
        if has_weights:
            ours["experts_from"] = weights
        else:
            is_gguf = Path(weights).is_file() or any(Path(weights).glob("**/*.gguf"))
            model, ours["config"] = weights, model if is_gguf else None
    if (count := ours.pop("kt_num_gpu_experts")) is not None:
        ours["gpu_experts"] = count
    if ours.pop("disable_radix_cache"):
        ours["prefix_cache_size"] = 0
    if (count := ours.pop("tensor_parallel_size") or 1) > 1 and ours["device"] in ("auto", "cuda"):
        ours["device"] = _spread(count, ours["device"])
    _translate_speculation(ours)
    return ours | {"model": model}


def _translate_speculation(options: dict[str, Any]) -> None:
    algorithm, steps, branches, verified = (
        options.pop(f"speculative_{name}")
        for name in ("algorithm", "num_steps", "eagle_topk", "num_draft_tokens")
    )
    options["speculative"] = options["speculative"] or _DRAFTERS.get(algorithm)
    # SGLang's count of draft tokens includes the one that the model gave itself.
    limits = list(filter(None, [steps, verified and verified - 1]))
    if options["speculative"] in (None, "off"):
        if limits or branches:
            notice("The sizes of drafts have no effect without --speculative-algorithm.")
        return
    options["speculative_tokens"] = options["speculative_tokens"] or min(limits, default=None)
    if (branches or 1) > 1:
        notice("--speculative-eagle-topk has no effect: a draft is one chain, not a tree.")


def _noticed(flag: str, reason: str) -> Callable[[Any], Any]:
    name = flag.removesuffix("=")

    def say(context: click.Context, option: click.Parameter, value: object) -> None:
        if value:
            notice(f"{name} has no effect: {reason}.")

    return click.option(name, is_flag=name == flag, hidden=True, expose_value=False, callback=say)


def _spread(wanted: int, device: str) -> str:
    from ktrt.backends.hybrid.request import parse_devices

    found = 0
    if parse_devices(device):
        import torch

        found = min(wanted, torch.accelerator.device_count())
    if found < wanted:
        notice(
            f"Using {found} GPUs, not the {wanted} of --tensor-parallel-size: there are no more."
        )
    return ",".join(f"cuda:{index}" for index in range(found)) or device


def _refuse_kt_kernel_files(folder: Path, model: str, target: str | None) -> None:
    from ktformats.container import read_header

    for path in sorted(folder.glob("*.safetensors"))[:8]:
        if any(".numa." in name for name in read_header(path)):
            command = f"ktconvert {shlex.quote(model)} --to {target or 'amxint8'} -o pack"
            raise InputError(
                f"{folder} is in kt-kernel's own format, which records no shapes. "
                f"Convert the original instead, and serve that: {command}"
            )
