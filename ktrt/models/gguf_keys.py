"""What a family sees of a GGUF, and how it says that the file omits a setting."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ktrt.models.config import Config


@dataclass(frozen=True)
class Omitted:
    """The original config gives this setting. With no config it is `value`, or else is refused."""

    key: str
    value: Any = None
    model: str | None = None  # The published one whose value it is. The user is then told.


class GgufKeys(Config):
    """The keys of the file's architecture, less its prefix."""

    def __init__(
        self,
        values: dict[str, Any],
        where: object,
        prefix: str,
        metadata: Mapping[str, Any],
        shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        super().__init__(values, where, prefix)
        self.metadata, self.shapes = metadata, shapes

    def optional(
        self, read: Callable[[str], Any], key: str, value: Any = None, model: str | None = None
    ) -> Any:
        return read(key) if self.has(key) else Omitted(key, value, model)

    def count(self, key: str) -> int:
        """Zero stands for none."""
        return self.size(key, 0, least=0)

    def layer_count(self) -> int:
        """Leaves out the MTP layers, which `block_count` includes."""
        drafting = sum(name.endswith(".nextn.eh_proj.weight") for name in self.shapes)
        blocks = self.size("block_count", limit=1024)
        return blocks - (self.count("nextn_predict_layers") or drafting)

    def layers_with(self, tensor: str) -> list[bool]:
        return [f"blk.{index}.{tensor}" in self.shapes for index in range(self.layer_count())]

    def width(self, tensor: str) -> int:
        """Gives its last axis, or 0 if no layer has it."""
        widths = (shape[-1] for name, shape in self.shapes.items() if name.endswith(f".{tensor}"))
        return next(widths, 0)

    def layer_counts(self, key: str) -> list[int]:
        """llama.cpp takes one for all layers, or a list."""
        count = self.layer_count()
        if not isinstance(self.given.get(key), list):
            return [self.count(key)] * count
        if len(values := self.indices(key)) < count:
            raise self._wrong(key, values, f"a list of {count} whole numbers")
        return values[:count]

    def one_number(self, *keys: str) -> float:
        """They are lists with a number for each layer, and all must be the same."""
        lists = [self._use(key, self._get(key, None)) for key in keys]
        values = [value for own in lists for value in (own if isinstance(own, list) else [own])]
        if not values or any(value != values[0] for value in values):
            raise self.error(f"{' and '.join(keys)} must hold one number for all layers")
        return self.like({keys[0]: values[0]}).number(keys[0])

    def layer_flags(self, key: str) -> list[bool]:
        """llama.cpp takes one for all layers, or a list, of numbers too."""
        given, count = self._use(key, self._get(key, None)), self.layer_count()
        values = given[:count] if isinstance(given, list) else [given] * count
        if len(values) != count or not all(value in (0, 1) for value in values):
            raise self._wrong(key, given, f"a list of {count} true and false")
        return list(map(bool, values))
