"""What a conversion has finished, kept so that the same command can go on from there."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ktformats.errors import InputError
from ktformats.files import read_object, write_whole
from ktformats.manifest import checksum, digest
from ktformats.staging import Staging
from ktrt.console import notice

_FILE = "journal.json"


class Journal:
    """`identity` digests each thing that the weights depend on, under a name that users know."""

    def __init__(self, staging: Staging, identity: Mapping[str, str]) -> None:
        self._staging, self._identity = staging, dict(identity)
        # A worker left over from another conversion then finds no file to write into.
        self.pack = staging.folder / f"pack-{digest(self._identity)}"
        self.scratch = staging.folder / f"scratch-{digest(self._identity)}"
        earlier = self._read()
        self.checksums: dict[str, str] = {}  # Only finished tensors have one.
        self.sensitivity: dict[str, float] = {}
        if earlier.get("identity") == self._identity:
            self.checksums, self.sensitivity = earlier["checksums"], earlier.get("sensitivity", {})
        else:
            if earlier:
                changed = [
                    key for key, now in identity.items() if earlier["identity"].get(key) != now
                ]
                notice(
                    f"{staging.folder} holds an unfinished conversion, but {' and '.join(changed)} "
                    "changed since. Starting again."
                )
            staging.clear()
        staging.keep = bool(self.checksums or self.sensitivity)
        self.scratch.mkdir(exist_ok=True)

    def record(self, checksums: Mapping[str, str]) -> None:
        if checksums:
            self.checksums |= checksums
            self._write()

    def record_sensitivity(self, sensitivity: Mapping[str, float]) -> None:
        """Another CPU would measure it a little differently, and so might choose other widths."""
        self.sensitivity = dict(sensitivity)
        self._write()

    def save_hidden(self, layer: int, hidden: np.ndarray) -> None:
        """Saves the calibration text's hidden state before that layer, over any earlier one."""
        latest = self.scratch / f"hidden-{layer}"
        write_whole(latest, checksum([hidden]).encode(), hidden.data)
        for earlier in set(self.scratch.glob("hidden-*")) - {latest}:
            earlier.unlink()

    def restore_hidden(self, last_layer: int, hidden: np.ndarray) -> int:
        """Returns the layer that it is the state before; 0, and untouched, if none is sound."""
        for layer in range(last_layer, 0, -1):
            if (path := self.scratch / f"hidden-{layer}").exists():
                with path.open("rb") as file:
                    claimed, content = file.read(len(checksum([]))), file.read()
                if claimed == checksum([content]).encode():
                    hidden[:] = np.frombuffer(content, np.float32).reshape(hidden.shape)
                    return layer
        return 0

    def _write(self) -> None:
        content: dict[str, object] = {"identity": self._identity, "checksums": self.checksums}
        content |= {"sensitivity": self.sensitivity} if self.sensitivity else {}
        write_whole(self._staging.folder / _FILE, json.dumps(content).encode())
        self._staging.keep = True

    def _read(self) -> dict[str, Any]:
        try:
            found = read_object(self._staging.folder / _FILE)
        except InputError:
            return {}
        sound = all(isinstance(found.get(key), dict) for key in ("identity", "checksums"))
        return found if sound else {}
