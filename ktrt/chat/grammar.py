"""Holds a reply to a JSON schema, tool calls or a grammar, token by token, through llguidance."""

from __future__ import annotations

import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from ktformats.errors import InputError
from ktrt.cancellation import check_cancelled
from ktrt.chat.constraints import GrammarConstraint, cause
from ktrt.chat.dialect import Dialect
from ktrt.chat.errors import QuotingError
from ktrt.chat.json_values import children, require_json
from ktrt.chat.tokenizer import Tokenizer
from ktrt.chat.tools import Tool
from ktrt.confined.pool import ConfinedError, LimitError, call

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Kind = Literal["gbnf", "regex", "choice"]

MAX_SCHEMA_BYTES = 256 * 1024
# llguidance takes seconds over far more of these, and overflows its stack on chains of references.
MAX_PROPERTIES = 1000
MAX_PATTERN_LENGTH = 4096
MAX_REFERENCE_LEVELS = 1000
MAX_COMPILE_SECONDS = 2.0
# An optional property takes four items.
_LIMITS: dict[str, Any] = {"max_items_in_row": 8 * MAX_PROPERTIES, "verbose_errors": False}
# GBNF becomes one large terminal, or is parsed character by character. Each takes far more work.
_SOURCE_LIMITS = _LIMITS | {
    "initial_lexer_fuel": 5_000_000,
    "step_lexer_fuel": 2_000_000,
    "step_max_items": 5_000_000,
}
_STACK_BYTES = 64 * 2**20  # The references allowed overflow 2 MiB, which may be all a thread has.
_stack_size_lock = threading.Lock()


class Grammars:
    """Makes the constraints for one model. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._stop_tokens = sorted(token for token in stop_tokens if token < vocab_size)
        self._vocabularies: dict[frozenset[str], LLTokenizer] = {}
        self._lock = threading.Lock()

    def constraint(
        self,
        dialect: Dialect | None,
        prompt: str,
        *,
        schema: dict[str, Any] | None = None,
        tools: Sequence[Tool] = (),
        forced: bool = False,
        single: bool = False,
    ) -> GrammarConstraint:
        """Holds a reply to JSON that fits `schema`, or calls of `tools`, after any reasoning.

        `forced` asks for at least one call, and `single` for at most one. With tools alone, the
        text is free and any calls in it fit their schemas. This may take a second.
        """
        dialect = dialect or Dialect("plain")
        field = "response_format" if schema is not None and not forced else "tools"
        if tools and not dialect.syntax:
            raise InputError("This model has no known format for tool calls.", "tools")
        if not isinstance(schema, dict | None):
            raise InputError("The schema must be a JSON object.", "response_format")
        _require_within_limits(schema, "response_format")
        for tool in tools:
            check_cancelled()
            _require_within_limits(tool.parameters, "tools")

        grammar = dialect.grammar(prompt, schema, tools, forced, single)
        self._try(f"A schema in {field}", field, "try_compiling", grammar, _LIMITS)
        matcher = _compile(self._vocabulary(dialect.markers), grammar, _LIMITS)
        if matcher.is_error():
            if tools and field != "tools":
                self.constraint(dialect, prompt, tools=tools)  # Raises if the fault is theirs.
            fault = cause(matcher.get_error())
            raise QuotingError(f"A schema in {field} cannot be enforced", fault, field)
        return self._held_to(dialect, matcher)

    def from_source(
        self,
        dialect: Dialect | None,
        prompt: str,
        kind: Kind,
        source: str | Sequence[str],
        field: str,
    ) -> GrammarConstraint:
        """Holds a reply to a client's grammar, regex or choices, after any reasoning.

        A source of the kind "gbnf" may be Lark too. This may take a second.
        """
        dialect = dialect or Dialect("plain")
        text = source if isinstance(source, str) else "\n".join(source)
        if len(text.encode()) > MAX_SCHEMA_BYTES:
            raise InputError(f"{field} is longer than {MAX_SCHEMA_BYTES:,} bytes.", field)
        frames = dialect.frames(prompt, "@answer")
        matchers = []
        for grammar in self._try(field, field, "convert", kind, source, frames, _SOURCE_LIMITS):
            matchers.append(_compile(self._vocabulary(dialect.markers), grammar, _SOURCE_LIMITS))
            if error_text := matchers[-1].get_error():
                raise QuotingError(f"{field} cannot be enforced", cause(error_text), field)
        return self._held_to(dialect, *reversed(matchers))

    def _held_to(
        self, dialect: Dialect, matcher: LLMatcher, reasoning: LLMatcher | None = None
    ) -> GrammarConstraint:
        token_bytes = partial(self._tokenizer.token_bytes, shown=dialect.markers)
        signs = dialect.tags.open.encode(), dialect.tags.close.encode()
        return GrammarConstraint(matcher, self._stop_tokens, token_bytes, reasoning, signs)

    def _try(self, subject: str, field: str, function: str, *arguments: object) -> Any:
        """Compiles in a child first, since in this process nothing could stop it."""
        if not self._stop_tokens:
            raise InputError(f"This model has no end token, which {field} needs.", field)
        try:
            return call(f"grammars:{function}", *arguments, seconds=MAX_COMPILE_SECONDS)
        except LimitError as error:
            message = f"{subject} is too complex to compile: {error}. Simplify it."
            raise InputError(message, field) from None
        except ConfinedError as error:
            raise QuotingError(f"{subject} cannot be enforced", cause(str(error)), field) from None

    def _vocabulary(self, markers: frozenset[str]) -> LLTokenizer:
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if markers not in self._vocabularies:
                shown = _TokenView(self._tokenizer, self._vocab_size, self._stop_tokens, markers)
                self._vocabularies[markers] = LLTokenizer(TokenizerWrapper(shown))
            return self._vocabularies[markers]


class _TokenView:
    """The tokenizer as the reply's parser sees it, in the shape that llguidance wraps.

    A marker is plain text, whether it is one token or several. A token that shows nothing is empty,
    and so is never allowed.
    """

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, size: int, stop_tokens: Sequence[int], markers: frozenset[str]
    ) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = stop_tokens[0]
        self.tokens = [
            b"" if token in stop_tokens else tokenizer.token_bytes(token, shown=markers) or b""
            for token in range(size)
        ]

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode(text.decode(errors="replace"), add_special_tokens=False)


def _compile(vocabulary: LLTokenizer, grammar: str, settings: dict[str, Any]) -> LLMatcher:
    from llguidance import LLMatcher, LLParserLimits

    check_cancelled()
    limits = LLParserLimits(**settings)
    with ThreadPoolExecutor(1) as thread, _stack_size_lock:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            compiled = thread.submit(LLMatcher, vocabulary, grammar, log_level=0, limits=limits)
        finally:
            threading.stack_size(usual)
    matcher = compiled.result()
    matcher.compute_bitmask()  # Some faults show only now, and the engine is spared the work.
    return matcher


def _require_within_limits(schema: object, field: str) -> None:
    require_json(schema, field, MAX_SCHEMA_BYTES)
    # A reference is followed once, so no chain is deeper than all the references' depths together.
    depths: dict[tuple[int, str], int] = {}

    def visit(value: object, depth: int, scope: int) -> None:
        if isinstance(value, dict):
            if isinstance(value.get("$id", value.get("id")), str):
                scope = id(value)  # Under it, the same reference means another schema.
            if isinstance(reference := value.get("$ref"), str):
                depths[scope, reference] = max(depth, depths.get((scope, reference), 0))
            for key, limit, unit in (
                ("properties", MAX_PROPERTIES, "properties in one object"),
                ("required", MAX_PROPERTIES, "properties in one object"),
                ("prefixItems", MAX_PROPERTIES, "prefixItems in one array"),
                ("pattern", MAX_PATTERN_LENGTH, "characters in one pattern"),
            ):
                if isinstance(sized := value.get(key), dict | list | str) and len(sized) > limit:
                    raise InputError(f"A schema in {field} has over {limit:,} {unit}.", field)
        for child in children(value):
            visit(child, depth + 1, scope)

    visit(schema, 1, 0)
    if sum(depths.values()) > MAX_REFERENCE_LEVELS:
        raise InputError(
            f"A schema in {field} may nest over {MAX_REFERENCE_LEVELS:,} levels through $ref. "
            "Use fewer definitions.",
            field,
        )
