"""The base of the pydantic models that describe what callers send."""

import json
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError, core_schema

from ktformats.errors import InputError
from ktrt.cancellation import check_cancelled

_KINDS: dict[Any, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "text",
    list: "a list",
    tuple: "a list",
    dict: "an object",
}
_NULL = {"type": "null"}
_TAG = "\0"  # Tells a union's tag from a member's name, in an error's location.


TokenId = Annotated[int, Field(ge=0, lt=2**31)]


def aliased(*names: str) -> Any:
    """A field with several names. Of those that are given, the first wins."""
    others = f"Also named {', '.join(names[1:])}"
    return Field(default=None, validation_alias=AliasChoices(*names), description=others)


def _whole(value: object) -> object:
    """JSON has one kind of number, and some clients write 40 as 40.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _allow_nulls(schema: dict[str, Any]) -> None:
    members = schema["properties"]
    for name in members.keys() - schema.get("required", ()):
        if _NULL not in members[name].get("anyOf", ()):
            members[name] = {"anyOf": [members[name], _NULL]}


def _stop_at_first_error(schema: object) -> None:
    """A list of millions of wrong items would otherwise give gigabytes of errors."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        for child in schema.values():
            _stop_at_first_error(child)


class RequestModel(BaseModel):
    """An object in a request. A null is the same as nothing, and unknown members are kept."""

    model_config = ConfigDict(strict=True, extra="allow", json_schema_extra=_allow_nulls)

    # Members that are known and cannot change the answer. Subclasses add to these.
    advisory: ClassVar[str] = "cache_control"

    @classmethod
    def parse(cls, given: object, strict: bool = True) -> Self:
        try:
            return cls.model_validate(given, strict=strict)
        except ValidationError as error:
            raise _input_error(error.errors(include_input=False)[0]) from None

    def ignored(self) -> Iterator[str]:
        """The paths of the unknown members, here and below, without the places in lists."""
        yield from (name for name in self.model_extra or () if name not in _known(type(self)))
        for name, value in vars(self).items():
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, RequestModel):
                    yield from (f"{name}.{path}" for path in child.ignored())

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        check_cancelled()
        if isinstance(given, Mapping):
            return {name: _whole(value) for name, value in given.items() if value is not None}
        return given

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        schema = handler(source)
        _stop_at_first_error(schema)
        return schema


class UnknownType(RequestModel):
    """An object whose type has no model here."""

    type: str

    def ignored(self) -> Iterator[str]:
        yield self.type


@cache
def aliases(model: type[RequestModel]) -> dict[str, list[Any]]:
    found = {name: field.validation_alias for name, field in model.model_fields.items()}
    return {name: a.choices for name, a in found.items() if isinstance(a, AliasChoices)}


@cache
def _known(model: type[RequestModel]) -> frozenset[str]:
    advisory = (vars(base).get("advisory", "").split() for base in model.__mro__)
    return frozenset().union(*advisory, *aliases(model).values())


class Tagged:
    """Marks a union whose member is chosen by a value's kind, or by an object's `type`.

    So a fault is reported once, at its place, and never passes as another member.
    """

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        members = [member for member in get_args(source) if member is not type(None)]
        choices = {tag: handler.generate_schema(each) for each in members for tag in _tags(each)}
        _stop_at_first_error(choices)

        def choose(value: object) -> str:
            if isinstance(value, Mapping):
                tag = f'{_TAG}of the type "{value.get("type")}"'
                return tag if tag in choices else _TAG + _KINDS[dict]
            tag = _TAG + _KINDS.get(type(value), "")
            return tag if tag in choices or type(value) is not int else _TAG + _KINDS[float]

        named = (tag.removeprefix(_TAG) for tag in choices if not tag.endswith('"None"'))
        return core_schema.tagged_union_schema(
            choices,
            choose,
            custom_error_type="either",
            custom_error_message=f"It must be {' or '.join(named)}",
        )

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        described = handler(schema)
        return {"anyOf": [*described["oneOf"]]}  # `UnknownType` overlaps with every object.


def _tags(member: Any) -> list[str]:
    origin = get_origin(member) or member
    if origin is Annotated:
        return _tags(get_args(member)[0])
    if origin is Literal:
        return _tags(type(get_args(member)[0]))
    if issubclass(origin, RequestModel):
        field = origin.model_fields.get("type")
        if field and get_origin(field.annotation) is Literal:
            types = [*get_args(field.annotation), *([] if field.is_required() else [None])]
            return [f'{_TAG}of the type "{each}"' for each in types]
        origin = dict
    return [_TAG + _KINDS[origin]]


class Only:
    """Marks a field that would change the answer, and is taken only when it asks for nothing."""

    def __init__(self, *neutral: object) -> None:
        self._neutral = neutral

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return core_schema.no_info_plain_validator_function(self._check)

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        return {"enum": [None, *self._neutral]}

    def _check(self, value: object) -> object:
        # In Python 0 equals false, and in a request it may ask for something else.
        is_bool = isinstance(value, bool)
        if any(value == each and is_bool == isinstance(each, bool) for each in self._neutral):
            return value
        other = f", or set it to {json.dumps(self._neutral[0])}" if self._neutral else ""
        raise PydanticCustomError("only", "is not supported. Remove it{other}", {"other": other})


Absent = Annotated[Any, Only()]
Empty = Annotated[Any, Only([], {}, "")]
Off = Annotated[Any, Only(False)]


def _input_error(error: ErrorDetails) -> InputError:
    steps = [step for step in error["loc"] if not str(step).startswith(_TAG)]
    field = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps).removeprefix(".")
    match error["type"]:
        case "only":
            return InputError(f"{field} {error['msg']}.", field)
        case "missing":
            return InputError(f"{field} is missing.", field)
        case "model_type":
            reason = "It must be an object"
        case "value_error":
            reason = str(error["ctx"]["error"]).removesuffix(".")
        case _:
            reason = error["msg"]
    return InputError(f"Invalid {field}: {reason}.", field)
