"""Tools as the TypeScript declarations that Kimi-K2.5 was trained on.

Its template takes them as `tools_ts_str`, which the model's own tokenizer class would supply.
"""

import json
from collections.abc import Sequence
from typing import Any

from ktrt.chat.tools import Tool

_INDENT = "  "
_SELF = "parameters"  # The name of a schema that refers to itself.
_IN_UNIONS = {
    **{name: name for name in ("string", "number", "boolean", "null")},
    "integer": "number",
    "object": "{}",
    "array": "Array<any>",
}
_BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_ENUM_TYPES: dict[str, Any] = {
    "string": str,
    "number": int | float,
    "integer": int,
    "boolean": bool,
}


def typescript_declarations(tools: Sequence[Tool]) -> str:
    """Gives "" if a schema has no such form. The template then lists JSON, as Kimi's code does."""
    try:
        functions = "".join(_Function(tool).declaration() for tool in tools)
    except (AttributeError, LookupError, TypeError, ValueError):
        return ""
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"


class _Function:
    def __init__(self, tool: Tool) -> None:
        self._tool = tool
        self._definitions: dict[str, Any] = {}
        self._is_recursive = False

    def declaration(self) -> str:
        tool = self._tool
        parameters = json.loads(json.dumps(tool.parameters, sort_keys=True))
        argument, interfaces = self._object(parameters, ""), ""
        if self._is_recursive:
            interfaces = f"interface {_SELF} {_braced(self._fields(parameters, _INDENT), '')}\n"
            argument = _SELF
        for name, schema in list(self._definitions.items()):
            interfaces += _comment(schema.get("description"), "")
            interfaces += f"interface {name} {self._type(schema, '')}\n"
        signature = f"type {tool.name} = (_: {argument}) => any;\n"
        return interfaces + _comment(tool.description, "") + signature

    def _type(self, schema: Any, indent: str) -> str:
        if isinstance(schema, bool) or schema == {}:
            return "null" if schema is False else "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(option, indent) for option in schema["anyOf"])
        if "enum" in schema:
            return _enum(schema)
        match schema["type"]:
            case list(names):
                return " | ".join(_IN_UNIONS[name] for name in names)
            case "object":
                return self._object(schema, indent)
            case "array":
                item, inner = schema.get("items") or {}, indent + _INDENT
                if notes := _notes(item, inner):
                    return f"Array<\n{notes}{inner}{self._type(item, inner)}\n{indent}>"
                return f"Array<{self._type(item, indent)}>"
            case name:
                return "number" if name == "integer" else str(name)

    def _reference(self, reference: str) -> str:
        if reference == "#":
            self._is_recursive = True
            return _SELF
        name = reference.rpartition("/")[2]
        if not reference.startswith("#/$defs/") or name not in self._definitions:
            raise LookupError(reference)
        return name

    def _object(self, schema: dict[str, Any], indent: str) -> str:
        self._definitions |= schema.get("$defs") or {}
        inner = indent + _INDENT
        fields = self._fields(schema, inner)
        if (others := schema.get("additionalProperties")) is not None:
            kind = "never" if others is False else self._type(others, inner)
            fields.append(f"{inner}[k: string]: {kind}")
        return _braced(fields, indent)

    def _fields(self, schema: dict[str, Any], indent: str) -> list[str]:
        required = set(schema.get("required", ()))
        fields = {}
        for name, member in schema.get("properties", {}).items():
            notes = _notes(member, indent)
            if isinstance(member, dict) and (default := member.get("default")) is not None:
                is_number = isinstance(default, int | float)  # Booleans too are spelt as Python's.
                shown = default if is_number else json.dumps(default, ensure_ascii=False)
                notes += f"{indent}// Default: {shown}\n"
            mark = "" if name in required else "?"
            fields[mark, name] = f"{notes}{indent}{name}{mark}: {self._type(member, indent)}"
        return [fields[key] for key in sorted(fields)]


def _enum(schema: dict[str, Any]) -> str:
    declared = schema.get("type", "")
    if isinstance(declared, list):
        [declared] = declared if len(declared) == 1 else [t for t in declared if t != "null"]
    values = schema["enum"]
    if not all(v is None or isinstance(v, _ENUM_TYPES.get(declared, object)) for v in values):
        raise TypeError(declared)
    return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)


def _notes(schema: Any, indent: str) -> str:
    if isinstance(schema, bool):
        return ""
    is_plain = isinstance(schema.get("type"), str) and not schema.keys() & {"$ref", "anyOf", "enum"}
    keys = _BOUNDS.get(schema["type"], ()) if is_plain else ()
    bounds = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)
    return _comment(schema.get("description"), indent) + (bounds and f"{indent}// {bounds}\n")


def _comment(text: str | None, indent: str) -> str:
    lines = text.split("\n") if text else ()
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in lines)


def _braced(fields: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"
