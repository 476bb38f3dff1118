"""Saves a comparison's plot, and never in place of someone else's file."""

import os
from pathlib import Path
from typing import Any

from ktconvert.comparison.plot import OPENING, Point, draw
from ktformats.errors import InputError
from ktformats.files import first_bytes, write_whole
from ktrt.console import notice

_SERIES = {"pack": "Packs, through their kernels", "gguf": "GGUFs, decoded to float"}


def require_writable(path: Path, force: bool) -> None:
    if path.suffix.lower() != ".svg" or (path.exists() and not path.is_file()):
        raise InputError(f"The plot cannot be saved as {path}. Give --plot a file's name, in .svg.")
    if not path.parent.is_dir():
        raise InputError(f"{path.parent} is not a folder. Make it, or choose another --plot.")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"{path.parent.absolute()} is not writable. Choose another --plot.")
    if os.path.lexists(path) and not (force or first_bytes(path).startswith(OPENING.encode())):
        raise InputError(
            f"{path} exists, and is not an earlier plot. Choose another --plot, or pass --force."
        )


def save(facts: dict[str, Any], path: Path, force: bool) -> bool:
    """A failure only gives a notice, since the scores may have taken hours."""
    points = [
        Point(c["name"], _SERIES[c["kind"]], c["bytes"], c["kl_mean"], c["kl_error"] or 0.0)
        for c in facts["candidates"]
        if c["kl_mean"] is not None
    ]
    if not points:
        notice("There is no plot, since no KL divergence is finite.")
        return False
    try:
        require_writable(path, force)  # Another file may have taken the name meanwhile.
        write_whole(path, draw(points, f"{facts['source']}, {facts['tokens']:,} tokens").encode())
    except InputError as error:
        notice(f"The plot was not saved: {error}")
    except OSError as error:
        notice(f"The plot could not be saved as {path}: {error.strerror}.")
    else:
        return True
    return False
