"""Opens `--prompt-cache-dir` for one running model."""

import hashlib
import json
import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from ktformats.manifest import checksum
from ktformats.reader import Pack
from ktrt import _native
from ktrt.backends.native.runner import NativeRunner
from ktrt.kv_cache.folder import Folder
from ktrt.kv_cache.tier import MOST_READERS, DiskTier, Store
from ktrt.settings import Settings

if TYPE_CHECKING:
    from ktrt.backends.hybrid.runner import HybridRunner

_LAYOUT = 1  # Raise it if Python code changes what a block or its file holds.
_LEAST_DEFAULT_BYTES = 16 << 30
_BYTES_BETWEEN_STEPS = 256 << 20


def open_tier(
    pack: Pack,
    settings: Settings,
    runner: "NativeRunner | HybridRunner",
    stores: Sequence[Store],
    page_bytes: int,
) -> DiskTier | None:
    if settings.prompt_cache_dir is None:
        return None
    # A large model has large pages, and a disk to match.
    limit = settings.prompt_cache_size or max(_LEAST_DEFAULT_BYTES, pack.nbytes)
    identity = _identity(pack, settings, runner, stores)
    folder = Folder(Path(os.path.expanduser(settings.prompt_cache_dir)), identity, limit)
    return DiskTier(folder, stores, max(MOST_READERS, _BYTES_BETWEEN_STEPS // page_bytes))


def _identity(
    pack: Pack, settings: Settings, runner: "NativeRunner | HybridRunner", stores: Sequence[Store]
) -> bytes:
    """Covers all that decides a block's layout and its bits, apart from the tokens."""
    facts = {
        "layout": _LAYOUT,
        "release": version("ktrt"),
        "native module": checksum([Path(_native.__file__).read_bytes()]),
        "kernels": runner.device.kernels,  # Instruction sets round differently.
        "devices": None if isinstance(runner, NativeRunner) else runner.layout,
        "model": [pack.description.family, pack.description.config],
        "tensors": {
            name: [e.checksum, repr(e.storage)] for name, e in pack.manifest.tensors.items()
        },
        "unchecked": settings.skip_checks,  # The weights may then differ from their checksums.
        "cache type": runner.kv_dtype,
        "page": runner.capacity.page_tokens,
        "stores": [type(store).__name__ for store in stores],
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()
