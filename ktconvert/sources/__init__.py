"""Checkpoints as people download them. Each kind yields the same float32 weights.

The gguf package and the hub's client are imported only for the sources that need them.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ktconvert.sources.locate import Location, is_hub_id, locate
from ktconvert.sources.metadata import CONFIG_FILE
from ktconvert.sources.safetensors import open_safetensors
from ktconvert.sources.source import Source
from ktformats.errors import InputError

__all__ = ["Source", "config_folder", "open_headers", "open_source"]


def open_source(
    given: str,
    config: str | Path | None = None,
    mmproj: Path | None = None,
    mtp: bool = True,
    rest: Source | None = None,
) -> Source:
    """`given` is a folder, a GGUF or a Hugging Face id.

    `config` is the folder or id of the model that a GGUF was made from, and `mmproj` the file of
    its vision tower. Without `mtp`, any MTP layer is left out. With `rest`, only its experts are
    wanted, and that source gives the settings that a GGUF omits.
    """
    if not is_hub_id(given):
        location = locate(given)
        return _open(location, _original(config, given, location.format), mmproj, mtp, rest)
    from ktconvert.sources.hub.models import find_model
    from ktconvert.sources.hub.stubs import stubs

    model = find_model(given)
    original = _original(config, given, model.format)
    if model.format == "gguf" and model.download_bytes:
        with stubs(model) as location:  # Whatever the headers rule out is not downloaded.
            _open(location, original, mmproj, mtp, rest)
    return _open(model.download(), original, mmproj, mtp, rest)


@contextlib.contextmanager
def open_headers(
    given: str, config: str | Path | None = None, mmproj: Path | None = None, mtp: bool = True
) -> Iterator[Source]:
    """Opens a source as `open_source` does, but downloads no weights.

    Where `location.download_bytes` is not zero, the source's weights all read as zeros.
    """
    if not is_hub_id(given):
        yield open_source(given, config, mmproj, mtp)
        return
    from ktconvert.sources.hub.models import find_model
    from ktconvert.sources.hub.stubs import stubs

    model = find_model(given)
    original = _original(config, given, model.format)
    files = stubs(model) if model.download_bytes else contextlib.nullcontext(model.download())
    with files as location:
        yield _open(location, original, mmproj, mtp)


def config_folder(given: str) -> Path:
    """Finds or fetches the folder that `--config` names."""
    if is_hub_id(given):
        from ktconvert.sources.hub.models import fetch_config

        return fetch_config(given)
    return Path(given).parent if Path(given).name == CONFIG_FILE else Path(given)


def _open(
    location: Location,
    original: Path | None,
    mmproj: Path | None,
    mtp: bool,
    rest: Source | None = None,
) -> Source:
    if location.format == "gguf":
        from ktconvert.sources.gguf import open_gguf, open_gguf_experts

        if rest:
            return Source(location, open_gguf_experts(location.path, rest.model, rest.text, mtp))
        return Source(location, open_gguf(location.path, original, mmproj, mtp))
    if mmproj:
        raise InputError(f"--mmproj is for a GGUF, and {location.name} is not one. Leave it out.")
    return Source(location, open_safetensors(location.path, mtp))


def _original(config: str | Path | None, given: str, format: str) -> Path | None:
    if config is None:
        return None
    if format != "gguf":
        raise InputError(f"--config is for a GGUF, and {given} is not one. Leave it out.")
    folder = config_folder(str(config))
    if not (folder / CONFIG_FILE).exists():
        raise InputError(
            f"--config {config} has no {CONFIG_FILE}. "
            "Give the original model's folder, or its Hugging Face id (owner/name)."
        )
    return folder
