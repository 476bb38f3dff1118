"""Typed, checked access to a model's config.json, whichever spelling it uses."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ktformats.errors import InputError
from ktformats.files import is_count

_OTHER_SPELLINGS = {
    "num_local_experts": ("num_experts", "n_routed_experts"),
    "num_nextn_predict_layers": ("num_mtp_layers",),
}
MAX_CONTEXT = 1 << 30
_MAX_SIZE = 1 << 24
_MAX_LAYERS = 1024


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 1e-30 < value < 1e30


class Config:
    """`used` collects each value read, in one spelling: that is what a pack keeps."""

    def __init__(
        self,
        values: dict[str, Any],
        where: object,
        prefix: str = "",
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self._values = values
        self._defaults = defaults or {}
        self._where = where
        self._prefix = prefix
        self.used: dict[str, Any] = {}

    @property
    def given(self) -> dict[str, Any]:
        """Gives all that it was made from, read or not."""
        return dict(self._values)

    def aside(self) -> "Config":
        """Gives a copy whose reads the pack will not keep, for other spellings and for checks."""
        return self.like(self._values)

    def like(self, values: dict[str, Any]) -> "Config":
        return Config(values, self._where, self._prefix, self._defaults)

    def require(self, key: str, implemented: Any) -> None:
        self.aside().choice(key, implemented)

    def renamed(self, **spellings: str) -> dict[str, Any]:
        """Gives each of our keys the value of the config's own spelling of it, if it has that."""
        return {
            ours: self._values[own]
            for ours, own in spellings.items()
            if self._values.get(own) is not None
        }

    def layer_count(self) -> int:
        return self.size("num_hidden_layers", limit=_MAX_LAYERS)

    def per_layer(
        self, key: str, options: Sequence[Any], default: Callable[[int], Any]
    ) -> list[Any]:
        count = self.layer_count()
        values = self._get(key, None) or list(map(default, range(count)))
        if not isinstance(values, list | str) or len(values) != count:
            raise self._wrong(key, values, f"a list of num_hidden_layers = {count} items")
        for value in values:
            self._implemented(key, value, options)
        return self._use(key, list(values))

    def routed_layers(self, default: Callable[[int], bool]) -> list[bool]:
        kinds = ["dense", "sparse"]
        given = self.per_layer("mlp_layer_types", kinds, lambda index: kinds[default(index)])
        return [kind == "sparse" for kind in given]

    def indices(self, key: str) -> list[int]:
        return self._list(key, is_count, "whole numbers")

    def has(self, key: str) -> bool:
        return self._get(key, None) is not None

    def size(
        self, key: str, default: int | None = None, limit: int = _MAX_SIZE, least: int = 1
    ) -> int:
        value = self._get(key, default)
        if type(value) is float and value.is_integer():
            value = int(value)
        if not is_count(value, least) or value > limit:
            raise self._wrong(key, value, f"a whole number from {least} to {limit:,}")
        return self._use(key, value)

    def number(self, key: str, default: float | None = None, allow_zero: bool = False) -> float:
        value = self._get(key, default)
        if not (_is_positive(value) or (allow_zero and value == 0)):
            raise self._wrong(key, value, "a positive number")
        return self._use(key, float(value))

    def negative(self, key: str) -> float:
        """Zero stands for none."""
        value = self._get(key, 0)
        if not (type(value) in (int, float) and -1e30 < value <= 0):
            raise self._wrong(key, value, "a negative number")
        return self._use(key, float(value))

    def numbers(self, key: str, count: int) -> list[float]:
        values = self._get(key, None)
        if (
            not isinstance(values, list)
            or len(values) != count
            or not all(map(_is_positive, values))
        ):
            raise self._wrong(key, values, f"a list of {count} positive numbers")
        return self._use(key, list(map(float, values)))

    def flag(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            raise self._wrong(key, value, "true or false")
        return self._use(key, value)

    def choice(self, key: str, *implemented: Any) -> Any:
        """The first is the default. Any other value is refused, as it would change the answers."""
        value = self._get(key, implemented[0])
        self._implemented(key, value, implemented)
        return value if value is None else self._use(key, value)

    def section(self, key: str, defaults: Mapping[str, Any] | None = None) -> "Config":
        """Reads a nested object, which may be absent."""
        values = self._get(key, {})
        if not isinstance(values, dict):
            raise self._wrong(key, values, "an object")
        section = Config(values, self._where, f"{self._prefix}{key}.", defaults)
        section.used = self.used.setdefault(key, {})
        return section

    def rope(self) -> "Config":
        return self.section("rope_parameters")

    def error(self, cause: str) -> InputError:
        return InputError(f"{self._where}: {cause}.")

    def _get(self, key: str, default: Any) -> Any:
        spellings = (key, *_OTHER_SPELLINGS.get(key, ()))
        given = (self._values[k] for k in spellings if self._values.get(k) is not None)
        return next(given, self._defaults.get(key, default))

    def _implemented(self, key: str, value: Any, options: Sequence[Any]) -> None:
        if value not in options:
            known = " or ".join(map(repr, options))
            raise self.error(
                f"{self._prefix}{key} = {value!r:.80} is not implemented, only {known}"
            )

    def _list(self, key: str, is_item: Callable[[Any], bool], items: str) -> list[Any]:
        values = self._get(key, [])
        if not isinstance(values, list) or not all(map(is_item, values)):
            raise self._wrong(key, values, f"a list of {items}")
        return self._use(key, values)

    def _use(self, key: str, value: Any) -> Any:
        self.used[key] = value
        return value

    def _wrong(self, key: str, value: Any, expected: str) -> InputError:
        found = "missing" if value is None else repr(value)[:80]
        return self.error(f"{self._prefix}{key} must be {expected}, and is {found}")
