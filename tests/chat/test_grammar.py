"""Constraints driven by random logits. pydantic, which wrote the schemas, judges the replies."""

import json
import re
from functools import cache
from typing import Annotated, Any, Literal

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field

from chat.real_templates import DIALECTS, decoded, dialect, read
from chat.sample_tokenizers import byte_tokenizer, hub_file, hub_special_tokens, llama2_tokenizer
from ktformats.errors import CheckError, InputError
from ktrt.chat import Detokenizer, Tokenizer, Tool
from ktrt.chat.grammar import Grammars
from real_models import GRANITE

Small = Annotated[int, Field(ge=-5, le=99)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Point(Strict):
    x: Small


class Draw(Strict):
    text: str
    text_colour: Literal["red", "1", ""]
    code: Annotated[str, Field(pattern=r"^[a-c/]{2}[0-9]$")] = ""
    short: Annotated[str, Field(min_length=2, max_length=3)] = ""
    note: str | None
    size: Small | bool | Annotated[str, Field(max_length=2)]
    points: Annotated[list[Point], Field(max_length=2)]


MODELS = {"draw": Draw, "draw_nothing": Strict}
TOOLS = [Tool(name, "", model.model_json_schema(), strict=True) for name, model in MODELS.items()]
DRAWN = {"text": "a\n<b>", "text_colour": "1", "note": None, "size": 12, "points": [{"x": 1}]}


class Model:
    """A tokenizer with more logits than tokens, and two stop tokens."""

    def __init__(self, backend_json, size, stops, chat=None, special=None):
        self.tokenizer = Tokenizer(backend_json, special or {})
        self.size, self.dialect = size + 7, chat
        self.stops = [self.tokenizer.token_id(stop) for stop in stops]
        self.grammars = Grammars(self.tokenizer, self.size, self.stops)
        self.markers = chat.markers if chat else ()
        # Markers and punctuation are likelier, so that replies end, and try to break out.
        texts = [self.tokenizer.token_bytes(i, shown=self.markers) or b"" for i in range(self.size)]
        self.bias = np.array([4.0 * bool(re.fullmatch(rb'["\n\]}1]|.?<.+>.?', t)) for t in texts])
        self.bias[self.stops] = 3

    def generate(self, seed, prompt="", **request):
        constraint = self.grammars.constraint(self.dialect, prompt, **request)
        detokenizer, text = Detokenizer(self.tokenizer, shown=self.markers), ""
        random = np.random.default_rng(seed)
        for _ in range(4000):
            logits = (self.bias + random.gumbel(size=self.size)).astype(np.float32)
            constraint.mask(logits)
            token = int(logits.argmax())
            assert np.isfinite(logits[token])
            constraint.advance(token)
            if token in self.stops:
                return text
            assert self.tokenizer.token_bytes(token, shown=self.markers)
            text += detokenizer.push(token)
        raise AssertionError(f"The reply does not end: {text!r}")

    def allows(self, text, prompt="", **request):
        constraint = self.grammars.constraint(self.dialect, prompt, **request)
        for token in [*self.tokenizer.encode(text, False), self.stops[-1]]:
            logits = np.zeros(self.size, np.float32)
            constraint.mask(logits)
            if logits[token]:
                return False
            constraint.advance(token)
        return True


@cache
def model(name):
    """Its dialect's closing tags are single, special tokens, as many real ones are."""
    backend, chat = byte_tokenizer(), dialect(name) if name else None
    backend.add_special_tokens(["<end>", "<hidden>", *sorted(chat.markers if chat else ())])
    return Model(backend.to_str(), backend.get_vocab_size(), ["<eos>", "<end>"], chat)


def checked_calls(chat, prompt, text):
    _, content, calls = read(chat.parser(prompt, TOOLS, True), [text])
    for name, arguments in calls:
        MODELS[name].model_validate_json(arguments)
    return content, calls


def written(name, *arguments):
    return dialect(name).syntax.write([{"name": "draw", "arguments": a} for a in arguments])


@pytest.mark.parametrize("name", DIALECTS)
def test_forced_calls_are_read_back_and_fit_their_schemas(name):
    for seed in range(8):
        prompt, single = ["", dialect(name).tags.open][seed % 2], seed >= 4
        tools = TOOLS[:1] if single else TOOLS
        text = model(name).generate(seed, prompt, tools=tools, forced=True, single=single)
        content, calls = checked_calls(dialect(name), prompt, text)
        assert not content, text
        assert len(calls) == 1 if single else calls, text


@pytest.mark.parametrize("name", DIALECTS)
def test_a_forced_call_may_be_any_that_the_template_would_write(name):
    request = {"tools": TOOLS, "forced": True}
    for change in {}, {"note": "nullable", "size": True}, {"size": "ab", "short": "é🙂"}:
        arguments = {key: (DRAWN | change).get(key, ...) for key in Draw.model_fields}
        arguments = {key: value for key, value in arguments.items() if value is not ...}
        text = written(name, arguments)
        assert model(name).allows(text, **request)
        assert decoded(checked_calls(dialect(name), "", text)[1]) == [("draw", arguments)]
    assert model(name).allows(written(name, DRAWN, DRAWN), **request) == (name != "llama-3")
    for text in "", "No.", written(name, DRAWN)[:-2], written(name, DRAWN | {"size": 100}):
        assert not model(name).allows(text, **request)


@pytest.mark.parametrize("name", DIALECTS)
def test_unforced_text_is_free_and_its_one_call_is_held(name):
    request = {"tools": TOOLS, "single": True}
    assert model(name).allows("[No] <call> {here}.", **request)
    assert model(name).allows(
        ("" if name == "llama-3" else "So:\n") + written(name, DRAWN), **request
    )
    assert not model(name).allows(written(name, DRAWN, DRAWN), **request)
    assert not model(name).allows(written(name, {}), **request)
    for seed in range(4):
        text = model(name).generate(seed, **request)
        assert len(checked_calls(dialect(name), "", text)[1]) <= 1


@pytest.mark.parametrize("name", [None, "glm-4.5", "qwen3-coder"])
@pytest.mark.parametrize("prompt", ["", "<think>", "</think>"])
def test_an_answer_fits_its_schema_after_any_reasoning(name, prompt):
    for seed in range(4):
        text = model(name).generate(seed, prompt, schema=Draw.model_json_schema())
        if name:
            text = read(dialect(name).parser(prompt, (), False), [text])[1]
        Draw.model_validate_json(text)


def test_reasoning_is_allowed_where_the_prompt_leaves_it():
    glm, request = model("glm-4.5"), {"schema": {}}
    assert glm.allows("\n<think>Hm.</think>\n{}", **request)
    assert glm.allows("Hm.</think>{}", "<think>", **request)
    assert not glm.allows("{}", "<think>", **request)
    assert not glm.allows("<think>Hm.</think>{}", "</think>", **request)


def test_an_empty_schema_is_any_object():
    assert model(None).allows('{"a": [1,null]}', schema={})
    assert not model(None).allows("[]", schema={})


def test_a_schema_and_tools_allow_either():
    request = {"schema": Point.model_json_schema(), "tools": TOOLS}
    assert model("hermes").allows('{"x": 1}', **request)
    assert model("hermes").allows(written("hermes", DRAWN), **request)
    assert not model("hermes").allows("Text", **request)


def test_parameters_without_a_type_or_a_name():
    class Loose(BaseModel):
        value: Any

    for schema in Loose.model_json_schema(), {"type": "object"}:
        request = {"tools": [Tool("draw", "", schema)], "forced": True}
        for value in "text", 1.5, None, {"a": []}:
            assert model("qwen3-coder").allows(written("qwen3-coder", {"value": value}), **request)


def test_granite_with_its_own_tokenizer():
    text, chat = hub_file(GRANITE, "tokenizer.json").read_text("utf-8"), dialect("granite-3")
    granite = Model(text, 49155, ["<|end_of_text|>"], chat, hub_special_tokens(GRANITE))
    granite.bias *= 2
    assert granite.allows(written("granite-3", DRAWN), tools=TOOLS, forced=True)
    reply = granite.generate(0, tools=TOOLS[:1], forced=True, single=True)
    assert len(checked_calls(chat, "", reply)[1]) == 1


def test_sentencepiece_adds_no_space_to_dictated_text():
    backend = llama2_tokenizer()
    llama = Model(backend.to_str(), backend.get_vocab_size(), ["<unk>"])
    assert json.loads(llama.generate(0, schema={"const": {"ab é": "<s>"}})) == {"ab é": "<s>"}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "nothing"},
        {"type": "string", "pattern": "("},
        {"type": "string", "minLength": "many"},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
        {"$ref": "#/$defs/missing"},
        {"not": {"type": "string"}},
    ],
)
def test_a_schema_that_cannot_be_enforced_names_its_field(schema):
    tools = [Tool("f", "", {"properties": {"a": schema}, "required": ["a"]})]
    for name, request, field in (
        (None, {"schema": schema}, "response_format"),
        ("hermes", {"schema": {}, "tools": tools}, "tools"),
        ("glm-4.7", {"tools": tools, "forced": True}, "tools"),
    ):
        with pytest.raises(InputError) as error:
            model(name).allows("", **request)
        assert error.value.field == field


def chain(length):
    links = {f"{i}": {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(length)}
    return {"$defs": links | {f"{length}": {}}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    "schema",
    [
        nested(70),
        chain(4000),  # This one would overflow llguidance's stack, and end the process.
        {"title": "a" * 2**18},
        {"properties": {f"{i}": {} for i in range(1001)}},
        {"pattern": "a?" * 3000},
    ],
)
def test_a_schema_has_limits(schema):
    with pytest.raises(InputError, match="response_format"):
        model(None).allows("", schema=schema)


def test_a_schema_that_would_compile_for_minutes_is_stopped(monkeypatch):
    monkeypatch.setattr("ktrt.chat.grammar.MAX_COMPILE_SECONDS", 0.2)
    patterns = {f"^a{i}x.*$": {"type": "string"} for i in range(3000)}
    with pytest.raises(InputError, match="response_format is too complex"):
        model(None).allows("", schema={"type": "object", "patternProperties": patterns})


def test_a_union_that_would_take_gigabytes_is_refused():
    union = {f"{i}": 0 for i in range(10_000)} | {"anyOf": [{}] * 30_000}
    tools = [Tool("f", "", {"properties": {"a": union}})]
    with pytest.raises(InputError, match="too many alternatives"):
        model("qwen3-coder").allows("", tools=tools, forced=True)


def test_copies_go_their_own_ways():
    plain = model(None)
    first = plain.grammars.constraint(None, "", schema={"enum": [12, 34]})
    for constraint, (written, following) in (first.copy(), "12"), (first.copy(), "34"):
        constraint.advance(plain.tokenizer.token_id(written))
        constraint.mask(logits := np.zeros(plain.size, np.float32))
        assert np.flatnonzero(logits == 0).tolist() == [plain.tokenizer.token_id(following)]


def test_the_longest_chain_of_references_works():
    assert model(None).allows("[[]]", schema=chain(249))


def test_a_token_outside_the_grammar_fails_the_request():
    plain = model(None)
    with pytest.raises(CheckError):
        plain.grammars.constraint(None, "", schema={}).advance(plain.tokenizer.token_id("a"))
