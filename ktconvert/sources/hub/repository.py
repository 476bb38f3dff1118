"""The files of one Hugging Face repository at one commit, and their copies in the hub's cache."""

import contextlib
import glob
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import huggingface_hub
from huggingface_hub import utils
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from huggingface_hub.hf_api import RepoFile

from ktformats.errors import InputError
from ktformats.staging import free_bytes
from ktrt.console import notice, size_text
from ktrt.hub import current_commit, retried, transient_status

_RANGE_BYTES = 1 << 20


@dataclass(frozen=True)
class _File:
    size: int
    blob: str | None = None  # Its name in the cache, which commits share.


class Repository:
    """A repository at one commit. With no network, it has only the files in the cache."""

    def __init__(self, name: str, revision: str) -> None:
        self.name = name
        with self._explained(), _quietly():
            latest = current_commit(name, revision)
            self.folder = self._download(revision, [])
            if latest and latest != self.folder.name:  # At a 503, the library takes what it has.
                self.folder = self._download(latest, [])
        self.commit = self.folder.name
        try:
            with self._explained():
                self.files = retried(self._on_the_hub) if latest else self._on_the_hub()
                self.offline = False
        except InputError:
            if not self.folder.exists():
                raise
            self.files, self.offline = self._in_the_cache(), True
            notice(f"The hub did not answer. Using commit {self.commit[:7]} of {name}, as cached.")

    def bytes_to_fetch(self, names: Iterable[str]) -> int:
        return sum(self.files[name].size for name in names if not self._cached(name))

    def fetch(self, names: Iterable[str], show_progress: bool = False) -> None:
        """Names that the repository lacks are passed over."""
        wanted = [n for n in names if n in self.files and not (self.folder / n).exists()]
        if not wanted:
            return
        needed = self.bytes_to_fetch(wanted)
        self._require_room(needed, wanted)
        patterns = list(map(glob.escape, wanted))
        with (
            self._explained(),
            contextlib.nullcontext() if show_progress and needed else _quietly(),
        ):
            self._download(self.commit, patterns)

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """Fetches only the ranges that are read."""
        if cached := self._cached(name):
            with cached.open("rb") as file:
                yield file
            return
        opening = partial(huggingface_hub.HfFileSystem().open, f"{self.name}/{name}", "rb")
        with (
            self._explained(),
            retried(partial(opening, revision=self.commit, block_size=_RANGE_BYTES)) as remote,
        ):
            yield remote

    @property
    def _blobs(self) -> Path:
        return self.folder.parents[1] / "blobs"

    def _download(self, revision: str, patterns: list[str]) -> Path:
        download = partial(huggingface_hub.snapshot_download, self.name, revision=revision)
        return Path(retried(partial(download, allow_patterns=patterns)))

    def _on_the_hub(self) -> dict[str, _File]:
        entries = huggingface_hub.list_repo_tree(self.name, revision=self.commit, recursive=True)
        return {
            each.path: _File(each.size, each.lfs.sha256 if each.lfs else each.blob_id)
            for each in entries
            if isinstance(each, RepoFile)
        }

    def _in_the_cache(self) -> dict[str, _File]:
        paths = filter(Path.is_file, self.folder.rglob("*"))
        return {p.relative_to(self.folder).as_posix(): _File(p.stat().st_size) for p in paths}

    def _cached(self, name: str) -> Path | None:
        blob = self.files[name].blob
        places = [self.folder / name, *([self._blobs / blob] if blob else [])]
        return next(filter(Path.is_file, places), None)

    def _require_room(self, needed: int, names: list[str]) -> None:
        """What an interrupted download has left counts as room."""
        free = free_bytes(self.folder)
        for name in names:
            partial = self._blobs.glob(f"{self.files[name].blob}*.incomplete")
            free += sum(path.stat().st_size for path in partial)
        if needed > free:
            raise InputError(
                f"{self.name} needs {size_text(needed)} in {self.folder.parents[2]}, which has "
                f"{size_text(free)} free. Free some, or set HF_HUB_CACHE to a larger disk."
            )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # The library passes on those of its HTTP client too.
            detail = str(error).strip().partition("\n")[0].rstrip(".")
            cause = f"{detail}. Check the name, the network and `hf auth login`"
            if isinstance(error, GatedRepoError):
                cause = "it is gated. Accept its terms on its page, then run `hf auth login`"
            elif isinstance(error, RevisionNotFoundError):
                cause = "it has no such revision. Name one of its branches, tags or commits"
            elif status := transient_status(error):
                cause = f"the hub keeps answering {status}. Try again later; what came is kept"
            raise InputError(
                f"{self.name} is not a folder here, and could not be downloaded: {cause}."
            ) from None


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    verbosity, had_bars = utils.logging.get_verbosity(), not utils.are_progress_bars_disabled()
    utils.logging.set_verbosity_error()
    if had_bars:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        utils.logging.set_verbosity(verbosity)
        if had_bars:
            utils.enable_progress_bars()
