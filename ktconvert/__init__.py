"""Makes packs: `ktconvert.convert(source)`."""

import os
from collections.abc import Sequence
from pathlib import Path

__all__ = ["convert"]


def convert(
    source: str | os.PathLike[str],
    to: str = "amxint8",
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

    The arguments are those of the command; `overrides` is `--set`. A `size` takes the place of
    the default target. An archive is unpacked.
    Raises ktrt.InputError on bad input, and ktrt.CheckError if the pack fails its parity check.
    """
    from ktconvert import archives  # These come late, so that `--help` starts at once.
    from ktconvert.conversion import Options, run_conversion
    from ktconvert.sources.locate import with_revision
    from ktrt.console import parse_size

    target = None if size is not None and to == "amxint8" else to
    limit = None if size is None else parse_size(size)
    output = None if output is None else Path(output)
    if archives.is_archive(Path(source)):
        return Path(archives.unpack(Path(source), output, target, force, size=limit))
    options = Options(
        target,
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
        size=limit,
    )
    return run_conversion(with_revision(os.fspath(source), revision), options)
