"""A model's chat template, rendered in a sandbox with the dialect that transformers defines."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from ktformats.errors import InputError


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only opens a scope."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _PublicNamespace(Namespace):
    """Refuses private names, which Python would call as hooks from outside the sandbox."""

    def __init__(self, /, *pairs: Any, **attributes: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **attributes).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the namespace attribute {name!r} is unsafe")
        super().__setitem__(name, value)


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


class ChatTemplate:
    """Turns messages into the prompt for the assistant's next turn."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            dict=_DictFactory(),
            namespace=_PublicNamespace,
            raise_exception=_raise_exception,
            strftime_now=_strftime_now,
        )
        try:
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise InputError(
                f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}"
            ) from error
        self._variables = {**special_tokens, "tools": None, "documents": None}

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        try:
            return self._template.render(
                self._variables, messages=messages, add_generation_prompt=True
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(
                f"The model's chat template rejected the messages: {error}", "messages"
            ) from error
