"""`ktconvert compare`: packs and GGUFs, scored against one source on one text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ktconvert.comparison import plot_file
from ktconvert.comparison.table import describe

__all__ = ["compare", "describe"]


def compare(
    source: str,
    candidates: Sequence[str],
    text: Path | None = None,
    plot: Path | None = None,
    threads: int | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Gives what `--json` prints. `text` replaces the built-in one."""
    if plot:
        plot_file.require_writable(plot, force)

    from ktconvert.comparison.measurement import measure  # Brings in torch.

    facts = measure(source, candidates, text, threads)
    return facts | {"plot": str(plot) if plot and plot_file.save(facts, plot, force) else None}
