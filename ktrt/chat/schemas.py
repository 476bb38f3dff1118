"""What a JSON schema says of a parameter's type, for formats that write values bare."""

from collections.abc import Mapping
from typing import Any

from ktformats.errors import InputError
from ktrt.cancellation import check_cancelled
from ktrt.chat import json_values

Schema = Mapping[str, Any]

MAX_UNION_KEYWORDS = 20_000  # Each member of a union gets a copy of the keywords beside it.

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Qwen's templates write them.


def resolved(schema: object, root: Schema) -> dict[str, Any]:
    """`schema` with its local `$ref`, or an `allOf` of one, written out."""
    merged = dict(schema) if isinstance(schema, Mapping) else {}
    for _ in range(json_values.MAX_DEPTH):
        if isinstance(only := merged.get("allOf"), list) and len(only) == 1:
            key, target = "allOf", only[0]
        else:
            key, target = "$ref", _target(merged.get("$ref"), root)
        if not isinstance(target, Mapping):
            break
        del merged[key]
        merged = {**target, **merged}
    return merged


def alternatives(schema: object, root: Schema) -> list[dict[str, Any]]:
    """Schemas of one `type` each, which together allow what `schema` does."""
    found: list[dict[str, Any]] = []
    pending = [schema]
    expanded: set[int] = set()  # References may form a cycle.
    keywords = 0

    def counted(option: dict[str, Any]) -> dict[str, Any]:
        nonlocal keywords
        if (keywords := keywords + 1 + len(option)) > MAX_UNION_KEYWORDS:
            raise InputError("A parameter has too many alternatives. Simplify its schema.", "tools")
        return option

    check_cancelled()
    while pending:
        option = resolved(pending.pop(), root)
        union = option.pop("anyOf", None) or option.pop("oneOf", None)
        if not isinstance(union, list):
            found += [counted(option | {"type": name}) for name in _own_types(option)]
        elif id(union) not in expanded:
            expanded.add(id(union))
            pending += [counted(option | resolved(member, root)) for member in reversed(union)]
    return found


def parameter_types(parameters: Schema, key: str) -> set[str]:
    whole = resolved(parameters, parameters)
    properties = whole.get("properties")
    known = properties if isinstance(properties, Mapping) else {}
    schema = known.get(key, whole.get("additionalProperties"))
    try:
        return {option["type"] for option in alternatives(schema, parameters)}
    except InputError:  # The reply is under way, so the client is left to judge the value.
        return set(_TYPE_NAMES.values())


def typed_value(text: str, types: set[str]) -> object:
    """What bare text stands for. Text that fits none of `types` is left for the client to judge."""
    value = json_values.load_or(_PYTHON_WORDS.get(text.strip(), text), text)
    name = _TYPE_NAMES[type(value)]
    fits = name in types or (name == "integer" and "number" in types)
    return value if "string" not in types or (fits and name != "string") else text


def enum_values(schema: Schema) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def _target(reference: object, root: Schema) -> object:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: object = root
    for step in reference.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, Mapping) else None
    return target


def _own_types(schema: Schema) -> list[str]:
    declared = schema.get("type")
    if isinstance(declared, str | list):
        return [declared] if isinstance(declared, str) else list(map(str, declared))
    if (values := enum_values(schema)) is not None:
        return sorted({_TYPE_NAMES.get(type(value), "array") for value in values})
    return list(_TYPE_NAMES.values())
