"""Makes packs: `ktconvert.convert(source)`."""

import os
from collections.abc import Sequence
from pathlib import Path

__all__ = ["convert"]


def convert(
    source: str | os.PathLike[str],
    to: str | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    size: int | str | None = None,
    calibration: str | os.PathLike[str] | None = None,
    parity: bool = True,
    overrides: Sequence[str] = (),
    requantize: bool = False,
    numa_nodes: int | None = None,
    config: str | os.PathLike[str] | None = None,
    mmproj: str | os.PathLike[str] | None = None,
    mtp: bool = True,
    revision: str | None = None,
    allow_high_perplexity: bool = False,
    allow_zeros: bool = False,
    threads: int | None = None,
    max_memory: int | str | None = None,
    cluster: str | None = None,
    force: bool = False,
) -> Path:
    """Convert a model folder, a GGUF or a Hugging Face id, and return the pack's folder.

    The arguments are those of the command; `overrides` is `--set`. Without `to` or `size`, the
    target is amxint8. An archive is unpacked.
    Raises ktrt.InputError on bad input, and ktrt.CheckError if the pack fails its parity check.
    """
    from ktconvert import archives  # These come late, so that `--help` starts at once.
    from ktconvert.conversion import Options, run_conversion
    from ktconvert.sources.locate import with_revision
    from ktformats.errors import InputError
    from ktrt.console import parse_size

    to = to or (None if size else "amxint8")
    output = None if output is None else Path(output)
    if archives.is_archive(Path(source)):
        if size:
            raise InputError(f"{source} is a finished pack. Leave out the size.")
        return Path(archives.unpack(Path(source), output, to, force))
    options = Options(
        to,
        output,
        None if calibration is None else os.fspath(calibration),
        parity=parity,
        overrides=overrides,
        allow_high_perplexity=allow_high_perplexity,
        allow_zeros=allow_zeros,
        requantize=requantize,
        numa_nodes=numa_nodes,
        config=None if config is None else Path(config),
        mmproj=None if mmproj is None else Path(mmproj),
        mtp=mtp,
        threads=threads,
        max_memory=None if max_memory is None else parse_size(max_memory),
        cluster=cluster,
        force=force,
        size=None if size is None else parse_size(size),
    )
    return run_conversion(with_revision(os.fspath(source), revision), options)
