"""Reading a request's parameters. Each is honoured, advisory or refused; none is ignored."""

import contextlib
import json
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    ValidationError,
    model_validator,
)

from ktformats.errors import InputError
from ktrt.api.options import Options
from ktrt.api.pipeline import Pipeline
from ktrt.api.prompts import Prompt
from ktrt.server.reply import Exchange, Reply

_T = TypeVar("_T")
_KINDS: dict[type, str] = {str: "text", list: "a list", dict: "an object"}


def _stop_at_first_error(schema: object) -> None:
    """A list of millions of wrong items would otherwise give gigabytes of errors."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        for child in schema.values():
            _stop_at_first_error(child)


class Section(BaseModel):
    """An object in a request. A null is the same as nothing, and unknown members are advisory."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {name: value for name, value in given.items() if value is not None}
        return given

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        schema = handler(source)
        _stop_at_first_error(schema)
        return schema


class Parameters(Section):
    """A request's body. Fields typed Any are checked by the code that uses them."""

    # These cannot change the answer.
    advisory: ClassVar[frozenset[str]] = frozenset({"cache_control", "metadata", "store", "user"})
    # These would, so each is accepted only with a value that asks for nothing.
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    model: str | None = None

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        for name, value in body.items():
            if value is not None and name not in cls.advisory and name not in cls.model_fields:
                cls._require_neutral(name, value)
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, first["loc"]))
            reason = "It must be an object" if first["type"] == "model_type" else first["msg"]
            raise InputError(f"Invalid {field}: {reason}.", field) from None

    def own_names(self) -> Mapping[str, str]:
        """This request's names for the fields that the pipeline and the engine complain of."""
        return {}

    @contextlib.contextmanager
    def own_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            field = error.field or ""
            own = self.own_names().get(re.split(r"[.\[]", field)[0])
            if own is None:
                raise
            # A plain word such as "prompt" is a field's name only where it opens the message.
            mention = re.escape(field) if "_" in field else f"^{re.escape(field)}"
            error.args, error.field = (re.sub(mention, own, str(error)),), own
            raise

    @classmethod
    def _require_neutral(cls, name: str, value: object) -> None:
        if name not in cls.neutral:
            raise InputError(f"Unknown parameter {name!r}. Remove it.", name)
        neutral = cls.neutral[name]
        # In Python 0 equals false, and in a request it may ask for something else.
        if not any(value == v and isinstance(value, bool) == isinstance(v, bool) for v in neutral):
            alternative = f", or set it to {json.dumps(neutral[0])}" if neutral else ""
            raise InputError(f"{name} is not supported. Remove it{alternative}.", name)


class GenerationParameters(Parameters):
    """What an API implements: the way from its request to the pipeline, and its reply's format."""

    temperature: float | None = None
    top_k: int | None = Field(default=None, lt=2**31)
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    ignore_eos: bool = False
    stream: bool = False

    @abstractmethod
    def prompts(self, pipeline: Pipeline) -> list[Prompt]: ...

    @abstractmethod
    def options(self, room: int) -> Options:
        """`room` is the count of tokens that the longest prompt leaves of the context."""

    @abstractmethod
    def reply(self, exchange: Exchange) -> Reply: ...

    def _options(self, **others: Any) -> Options:
        return Options(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            seed=self.seed,
            ignore_eos=self.ignore_eos,
            **others,
        )


def require(value: object, kind: type[_T], field: str) -> _T:
    if not isinstance(value, kind):
        raise InputError(f"{field} must be {_KINDS[kind]}.", field)
    return value


def member(parent: Mapping[str, Any], name: str, kind: type[_T], field: str) -> _T:
    """A required member of the object at `field`."""
    return require(parent.get(name), kind, f"{field}.{name}")


def objects(given: object, field: str) -> list[tuple[dict[str, Any], str]]:
    """The objects in a list, each with its field."""
    places = ((item, f"{field}[{i}]") for i, item in enumerate(require(given, list, field)))
    return [(require(item, dict, place), place) for item, place in places]


def unsupported(field: str, *supported: str) -> InputError:
    return InputError(f"{field} must be {' or '.join(map(json.dumps, supported))}.", field)


def texts_or_token_ids(given: object, field: str, most: int) -> list[str | list[int]]:
    """One text or list of token ids, or a list of either."""
    is_batch = isinstance(given, list) and given and isinstance(given[0], str | list)
    batch: Any = given if is_batch else [given]
    if len(batch) > most:
        raise InputError(f"{field} has {len(batch)} entries, and the limit is {most}.", field)
    for entry in batch:
        if not isinstance(entry, str) and not is_token_ids(entry):
            raise InputError(
                f"{field} must be a text, a list of token ids, or a list of either.", field
            )
    return batch


def is_token_ids(given: object) -> bool:
    return isinstance(given, list) and all(type(i) is int and 0 <= i < 2**31 for i in given)
