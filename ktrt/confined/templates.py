"""Jinja as transformers defines it for chat templates."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only opens a scope."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _OwnList(list):
    """A list in a namespace. It is a copy, so Kimi's template may use it as a queue."""


class _PublicNamespace(Namespace):
    """Refuses private names, which Python would call as hooks from outside the sandbox."""

    def __init__(self, /, *pairs: Any, **attributes: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **attributes).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the namespace attribute {name!r} is unsafe")
        super().__setitem__(name, _OwnList(value) if type(value) is list else value)


class _DictFactory:
    """Stands in for the class `dict`, whose unbound methods would let a template mutate."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **items: Any) -> dict[Any, Any]:
        return dict(*pairs, **items)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike jinja2's own filter, this keeps the order of keys and does not escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


class _Environment(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        own = isinstance(obj, _OwnList) and attr in ("append", "pop")
        return own or super().is_safe_attribute(obj, attr, value)


@lru_cache(maxsize=8)
def _compiled(source: str) -> Template:
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters.update(tojson=_to_json)
    environment.globals.update(
        dict=_DictFactory(),
        namespace=_PublicNamespace,
        raise_exception=_raise_exception,
        strftime_now=_strftime_now,
    )
    try:
        return environment.from_string(source)
    except TemplateSyntaxError as error:
        raise TemplateError(f"at line {error.lineno}: {error.message}") from None


def global_names(source: str) -> list[str]:
    """Compiles the template."""
    return list(_compiled(source).globals)


def render(
    source: str, variables: dict[str, Any], most_characters: int, date: str | None
) -> str | None:
    """Gives None if the text passes `most_characters`. An ISO `date` stands for today's."""
    if date:
        variables["strftime_now"] = datetime.fromisoformat(date).strftime
    pieces, size = [], 0
    for piece in _compiled(source).generate(variables):
        if (size := size + len(piece)) > most_characters:
            return None
        pieces.append(piece)
    return "".join(pieces)
