"""Runs packs: `ktrt.load(pack)`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ktformats.errors import CheckError, InputError

if TYPE_CHECKING:
    from ktrt.inference import Model

__all__ = ["CheckError", "InputError", "load"]


def load(
    pack: str | os.PathLike[str],
    device: str = "auto",
    threads: int | None = None,
    *,
    max_model_len: int | None = None,
    kv_cache_dtype: str = "auto",
    skip_checks: bool = False,
    gpu_experts: int | str = "auto",
    gpu_prefill_threshold: int | None = None,
    chunked_prefill_size: int | None = None,
    speculative: str = "auto",
    prompt_cache_dir: str | os.PathLike[str] | None = None,
    prompt_cache_size: int | str | None = None,
) -> Model:
    """Map a pack, check it, and start its engine.

    Raises InputError for a pack that is missing or damaged, and CheckError for one that fails its
    probe or its parity report.
    """
    from ktrt.console import parse_size
    from ktrt.loading import load_model  # Late, so that `--help` starts at once.
    from ktrt.settings import Settings

    if isinstance(prompt_cache_size, str):
        prompt_cache_size = parse_size(prompt_cache_size)
    settings = Settings(
        device,
        threads,
        max_model_len,
        kv_cache_dtype,
        chunked_prefill_size,
        skip_checks=skip_checks,
        gpu_experts=gpu_experts,
        gpu_prefill_threshold=gpu_prefill_threshold,
        speculative=speculative,
        prompt_cache_dir=prompt_cache_dir,
        prompt_cache_size=prompt_cache_size,
    )
    return load_model(Path(pack), settings)
