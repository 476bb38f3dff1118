"""The cache's entry for one model: which pack it became, and from which files."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from ktformats.errors import InputError
from ktformats.files import read_object, stamp, write_whole


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ktrt"


@dataclass
class Entry:
    pack: str = ""  # A folder of the cache.
    name: str | None = None  # The model's, where its source gives one.
    stamps: dict[str, list[int]] = field(default_factory=dict)  # Of local files and folders.
    checksums: dict[str, str] = field(default_factory=dict)  # Of those files.
    commits: dict[str, str] = field(default_factory=dict)  # For each owner/name@revision.
    earlier: list[str] = field(default_factory=list)  # Packs to remove once this one passes.

    @classmethod
    def read(cls, path: Path) -> Self:
        """An entry that is missing or damaged costs only a new look at the source."""
        try:
            return cls(**read_object(path))
        except (InputError, TypeError):
            return cls()

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps(asdict(self), indent=1).encode())

    def is_untouched(self, path: str) -> bool:
        return os.path.exists(path) and self.stamps.get(path) == list(stamp(Path(path)))
