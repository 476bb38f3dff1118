"""Conversations with tools through the real templates, and back through the reader."""

import json
from functools import cache

import pytest
from transformers import PreTrainedTokenizerFast

from chat.real_templates import (
    DECLARED,
    QUESTION,
    SPECIAL,
    TEMPLATES,
    TOOLS,
    calls_for,
    conversation,
    decoded,
    read,
    source,
    template,
)
from chat.sample_tokenizers import byte_tokenizer, hub_config, hub_file, hub_special_tokens
from ktformats.errors import InputError
from ktrt.chat import (
    ChatTemplate,
    Detokenizer,
    Tokenizer,
    message_boundaries,
)
from ktrt.chat.messages import normalize_messages
from real_models import GRANITE, SMOLLM

THINKING = {"thinking": True}
R1, V31 = "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "deepseek-ai-DeepSeek-V3.1"
GRANITES = "granite-3.1", "ibm-granite-granite-3.3-2B-Instruct"
# Where the prompt ends otherwise than a past turn starts, what that turn's text follows.
TURN_STARTS = {R1: "<｜Assistant｜>", V31: "</think>"}


def render(name, messages, tools=TOOLS, variables=THINKING):
    return template(name).render(normalize_messages(messages), tools, variables)


@cache
def reference():
    return PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), **SPECIAL)


def render_in_transformers(name, messages, tools=DECLARED):
    messages = json.loads(json.dumps(messages))
    for message in messages:
        message["content"] = message["content"] or ""
        if "reasoning_content" in message:
            message["thinking"] = message["reasoning_content"]  # As gpt-oss's template names it.
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return reference().apply_chat_template(
        messages,
        tools,
        chat_template=source(name),
        add_generation_prompt=True,
        tokenize=False,
        thinking=True,
        enable_thinking=True,
        thinking_mode="enabled",
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_replayed_turn_reads_back_as_the_same_calls(name):
    dialect_name, turn_end = TEMPLATES[name]
    dialect = template(name).dialect
    assert dialect.name == dialect_name
    prompt, whole = render(name, [QUESTION]), render(name, conversation(calls_for(name)))
    if name in TURN_STARTS:
        prompt = whole[: whole.index(TURN_STARTS[name])] + TURN_STARTS[name]
    assert whole.startswith(prompt)
    turn, after = whole.removeprefix(prompt).split(turn_end, 1)

    reasoning, content, calls = read(dialect.parser(prompt, TOOLS, True), turn)
    assert decoded(calls) == calls_for(name)
    assert (reasoning, content) == ("Hm." if "Hm." in turn else "", "")
    assert all(f"of id{index}" in after for index in range(len(calls)))
    assert all(tool.name in prompt for tool in TOOLS)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, (dialect, _) in TEMPLATES.items()
        # The others get ids, tools or calls that their templates cannot write for themselves.
        if dialect not in ("kimi-k2", "mistral") and name not in (R1, V31, *GRANITES)
    ],
)
def test_prompts_with_tools_match_transformers(name):
    # Their templates would drop, move or refuse the text.
    beside = None if TEMPLATES[name][0] in ("llama-3", "gemma-4", "harmony") else "So."
    messages = [{"role": "system", "content": "Be brief."}, *conversation(calls_for(name), beside)]
    assert render(name, messages) == render_in_transformers(name, messages)


@pytest.mark.parametrize("name", [R1, V31])
def test_deepseek_gets_the_tools_and_calls_as_its_template_spells_them(name):
    messages = conversation(calls_for(name))
    theirs = render_in_transformers(name, messages, None)
    calls = theirs[theirs.index("<｜tool▁calls▁begin｜>") : theirs.index("<｜end▁of▁sentence｜>")]
    system, rest = render(name, [{"role": "system", "content": "S"}, *messages]).split("<｜User｜>")
    assert rest.count(calls) == rest.count("<｜Assistant｜>") == 1
    assert system.startswith("<bos>S\n\n## Tools")
    assert json.dumps(DECLARED[0]["function"]["parameters"]) in system


def test_granite_gets_its_calls_as_text():
    assert render(GRANITES[0], conversation([("clock.now", {})])).endswith(
        "<|start_of_role|>assistant<|end_of_role|>"
        '<|tool_call|>[{"name": "clock.now", "arguments": {}}]<|end_of_text|>\n'
        "<|start_of_role|>tool_response<|end_of_role|>of id0<|end_of_text|>\n"
        "<|start_of_role|>assistant<|end_of_role|>"
    )


def test_kimi_gets_its_own_ids():
    name = "moonshotai-Kimi-K2"
    messages = conversation(calls_for(name))
    text = json.dumps(messages)
    for old, new in ('"id0"', '"functions.write_file:0"'), ('"id1"', '"functions.clock.now:1"'):
        text = text.replace(old, new)
    assert render(name, messages) == render_in_transformers(name, json.loads(text))


def test_a_template_that_joins_strings_gets_the_arguments_as_one():
    joining = ChatTemplate(source(V31).replace(" | tojson", ""), SPECIAL)
    messages = conversation(calls_for(V31))
    assert joining.render(normalize_messages(messages), TOOLS, THINKING) == render(V31, messages)


def test_a_later_deepseek_v3_template_writes_its_own_calls():
    # V3-0324's differs from V3.1's in little but how it spells a call.
    later = source(V31).replace("'<｜tool▁sep｜>' + tool", "'<｜tool▁sep｜>```json' + tool")
    prompt = ChatTemplate(later, SPECIAL).render(normalize_messages(conversation([("f", {})])))
    assert "f<｜tool▁sep｜>```json{}" in prompt


def test_results_are_put_in_the_order_of_their_calls():
    question, calls, first, second = conversation(calls_for("GLM-4.6"))
    expected = render_in_transformers("GLM-4.6", [question, calls, first, second])
    assert render("GLM-4.6", [question, calls, second, first]) == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_system_message_is_lost(name):
    system, developer = ({"role": role, "content": f"[{role}]"} for role in ("system", "developer"))
    prompt = render(name, [system, developer, QUESTION])
    assert prompt.index("[system]") < prompt.index("[developer]")


def test_a_template_without_tools_refuses_them():
    plain = ChatTemplate(hub_config(SMOLLM)["chat_template"], {})
    assert plain.dialect.syntax is None
    for messages, tools, field in (
        ([QUESTION], TOOLS, "tools"),
        (conversation([("clock.now", {})]), (), "messages"),
    ):
        with pytest.raises(InputError, match="chat-template") as error:
            plain.render(normalize_messages(messages), tools)
        assert error.value.field == field


@pytest.mark.parametrize("switch", ["thinking", "enable_thinking"])
def test_either_switch_works_on_any_template(switch):
    assert render("Qwen3.5-4B", [QUESTION], (), {switch: False}).endswith("</think>\n\n")
    assert "<think></think>" in render(GRANITES[1], [QUESTION], (), {switch: True})


@pytest.mark.parametrize(
    "variables",
    [
        [],
        {"messages": []},
        {"tools": []},
        {"eos_token": ""},
        {"namespace": 1},
        {"thinking": "no"},
        {"thinking": True, "enable_thinking": False},
        {"mood": "\ud800"},
    ],
)
def test_bad_variables_are_refused(variables):
    with pytest.raises(InputError) as error:
        render("GLM-4.6", [QUESTION], (), variables)
    assert error.value.field == "chat_template_kwargs"


@cache
def hub_tokenizer(repository):
    text = hub_file(repository, "tokenizer.json").read_text("utf-8")
    return Tokenizer(text, hub_special_tokens(repository))


def test_only_the_markers_among_special_tokens_are_shown():
    tokenizer = hub_tokenizer(GRANITE)
    detokenizer = Detokenizer(tokenizer, shown=template(GRANITES[0]).dialect.markers)
    ids = tokenizer.encode("<|end_of_role|><|tool_call|>[]<|end_of_text|>")
    assert "".join(map(detokenizer.push, ids)) == "<|tool_call|>[]"


@pytest.mark.parametrize("repository", [GRANITE, SMOLLM])
def test_boundaries_are_the_lengths_of_the_conversation_so_far(repository):
    tokenizer = hub_tokenizer(repository)
    chat = ChatTemplate(hub_config(repository)["chat_template"], {})
    messages = [{"role": role, "content": "Hi"} for role in ("system", "user", "assistant", "user")]
    so_far = [chat.render(messages[:n], add_generation_prompt=False) for n in range(1, 5)]
    ids = tokenizer.encode(chat.render(messages), False)
    assert message_boundaries(tokenizer, ids) == [len(tokenizer.encode(t, False)) for t in so_far]


def test_an_unknown_format_has_boundaries_at_its_special_tokens():
    tokenizer = Tokenizer(byte_tokenizer().to_str(), {})
    assert message_boundaries(tokenizer, tokenizer.encode("<eos>ab<eos>c")) == [3]
