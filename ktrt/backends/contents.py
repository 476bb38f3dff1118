"""What planning knows of a pack, which need not exist yet."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from ktformats.storage import Storage


class Contents(Protocol):
    """An open `Pack` is one."""

    @property
    def nbytes(self) -> int: ...

    def storage(self, name: str) -> Storage: ...

    def routing_counts(self) -> Mapping[int, Sequence[int]]: ...
