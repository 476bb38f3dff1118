"""What a reply is held to: a JSON schema, a grammar, a regex or one of some choices."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from ktformats.errors import InputError
from ktrt.chat import json_values
from ktrt.inference.options import Format
from ktrt.validation import Absent, Off, RequestModel, Tagged, aliased

_Schema = Annotated[dict[str, Any] | str | None, Tagged]  # Or its JSON.
_ANY_OBJECT = {"type": "object"}


class _NamedSchema(RequestModel):
    advisory = "description name strict"

    definition: dict[str, Any] | None = Field(default=None, alias="schema")


class ResponseFormat(_NamedSchema):
    """Chat completions nest the schema in `json_schema`, and the other APIs do not."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _NamedSchema | None = None

    def formats(self, field: str) -> Iterator[Format]:
        schema = (self.json_schema or self).definition
        if self.type == "json_schema" and schema is None:
            field += ".json_schema.schema" if self.json_schema else ".schema"
            raise InputError(f"{field} is missing.", field)
        if self.type != "text":
            yield Format("json_schema", schema or _ANY_OBJECT, field)


class _StructuredOutputs(RequestModel):
    """This is vLLM's form."""

    definition: _Schema = Field(default=None, alias="json")
    json_object: bool = False
    grammar: str = ""
    regex: str = ""
    choice: list[str] = Field(default_factory=list)
    structural_tag: Absent = None

    def formats(self) -> Iterator[Format]:
        schema = self.definition or (_ANY_OBJECT if self.json_object else None)
        yield from _formats(schema, self.grammar, self.regex, self.choice, "structured_outputs")


class FormatParameters(RequestModel):
    advisory = "grammar_triggers guided_decoding_backend preserved_tokens"

    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    json_schema: _Schema = aliased("json_schema", "guided_json")
    grammar: str | None = aliased("grammar", "ebnf", "guided_grammar")
    regex: str | None = aliased("regex", "guided_regex")
    guided_choice: list[str] = Field(default_factory=list)
    structured_outputs: _StructuredOutputs | None = None
    grammar_lazy: Off = None
    structural_tag: Absent = None

    def format(self) -> Format | None:
        formats = self._all_formats()
        if (first := next(formats, None)) is None:
            return None
        for other in formats:
            if (other.kind, other.source) != (first.kind, first.source):
                message = f"Give {first.field} or {other.field}, not both."
                raise InputError(message, other.field)
        return first

    def _all_formats(self) -> Iterator[Format]:
        yield from self.response_format.formats("response_format")
        yield from _formats(self.json_schema, self.grammar, self.regex, self.guided_choice)
        if self.structured_outputs:
            yield from self.structured_outputs.formats()


def _formats(
    schema: _Schema, grammar: str | None, regex: str | None, choices: list[str], field: str = ""
) -> Iterator[Format]:
    """Front ends send an empty text for one that is not wanted."""
    if schema not in (None, ""):
        yield Format("json_schema", _loaded(schema, field or "json_schema"), field or "json_schema")
    if grammar and grammar.strip():
        yield Format("gbnf", grammar, field or "grammar")
    if regex:
        yield Format("regex", regex, field or "regex")
    if choices:
        yield Format("choice", choices, field or "guided_choice")


def _loaded(schema: _Schema, field: str) -> object:
    loaded = json_values.load_or(schema, ...) if isinstance(schema, str) else schema
    if loaded is ...:
        raise InputError(f"{field} must be a JSON schema, or its JSON as text.", field)
    return loaded
