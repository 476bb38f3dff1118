"""`/v1/messages`, through Anthropic's client and its types."""

import json

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from server.scripted_engine import CALLS, CALLS_REPLAYED, CALLS_REPLY, CITY, CONTEXT, NAME, REPLY

pytestmark = pytest.mark.usefixtures("engine")

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"name": "weather", "description": "Now", "input_schema": CITY}]
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, claude):
    def create(**parameters):
        parameters = {"model": NAME, "max_tokens": 300, "messages": HELLO, **parameters}
        if request.param == "whole":
            return Message.model_validate(claude.messages.create(**parameters).to_dict())
        with claude.messages.stream(**parameters) as stream:
            return stream.get_final_message()

    return create


def test_text_and_usage(ask, engine):
    engine.cached_tokens = 9
    message = ask(system="Be brief.")
    assert engine.last_prompt == "[system]Be brief.[user]Hello[assistant]<think></think>"
    assert ([block.text for block in message.content], message.stop_reason) == ([REPLY], "end_turn")
    assert message.usage.cache_read_input_tokens == 9
    assert message.usage.input_tokens == len(engine.last_prompt) - 9
    assert message.usage.output_tokens == len(REPLY.encode()) + 1


@pytest.mark.parametrize(
    ("parameters", "text", "reason", "sequence"),
    [
        ({"max_tokens": 2}, "Hi", "max_tokens", None),
        ({"stop_sequences": ["Bye", ", 世界", ", 世"]}, "Hi", "stop_sequence", ", 世"),
        ({"stop_sequences": ["Bye. Now"]}, REPLY, "end_turn", None),
        ({"max_tokens": 9 * CONTEXT}, REPLY, "end_turn", None),
        (
            {"max_tokens": 9 * CONTEXT, "extra_body": {"ignore_eos": True}},
            REPLY,
            "model_context_window_exceeded",
            None,
        ),
    ],
)
def test_endings(ask, parameters, text, reason, sequence):
    message = ask(**parameters)
    assert message.content[0].text == text
    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)


def test_thinking_calls_and_results_go_round(ask, engine):
    engine.reply = CALLS_REPLY
    message = ask(tools=TOOLS, thinking=THINKING)
    thinking, text, *calls = message.content
    assert (thinking.thinking, text.text) == ("Two cities.", "Looking.")
    assert ([(call.name, call.input) for call in calls], message.stop_reason) == (CALLS, "tool_use")
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": content}
        for call, content in zip(calls, ["Sun", [{"type": "text", "text": "Snow"}]], strict=True)
    ]
    turn = [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    ask(tools=TOOLS, thinking=THINKING, messages=HELLO + turn)
    assert engine.last_prompt.endswith(CALLS_REPLAYED)


def test_the_order_of_events(http, engine):
    engine.reply = CALLS_REPLY
    body = {"messages": HELLO, "tools": TOOLS, "thinking": THINKING, "stream": True}
    outline = []
    for event in http.post("/v1/messages", json=body).text.split("\n\n")[:-1]:
        name, data = (line.partition(": ")[2] for line in event.split("\n"))
        assert TypeAdapter(RawMessageStreamEvent).validate_python(json.loads(data)).type == name
        outline += [] if outline[-1:] == [name] else [name]
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert outline == ["message_start", *block * 4, "message_delta", "message_stop"]


def test_a_call_that_is_cut_off(claude, engine):
    engine.reply = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}'
    limit = engine.reply.index("lo")
    message = claude.messages.create(model=NAME, max_tokens=limit, messages=HELLO, tools=TOOLS)
    assert message.stop_reason == "max_tokens"


def test_a_last_assistant_message_is_continued(ask, engine):
    ask(messages=[*HELLO, {"role": "assistant", "content": "Well"}])
    assert engine.last_prompt == "[user]Hello[assistant]Well"


def test_what_a_coding_agent_sends(claude, engine):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    failed = {"type": "tool_result", "tool_use_id": "t", "content": "No", "is_error": True}
    call = {"type": "tool_use", "id": "t", "name": "weather", "input": {}}
    with claude.beta.messages.stream(
        model=NAME,
        max_tokens=32000,
        betas=["interleaved-thinking-2025-05-14", "context-management-2025-06-27"],
        system=[
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=1a2b3;"},
            {"type": "text", "text": "Code.", **cached},
        ],
        messages=[
            *HELLO,
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, call]},
            {"role": "user", "content": [failed, {"type": "text", "text": "Go on", **cached}]},
        ],
        tools=[TOOLS[0] | cached],
        metadata={"user_id": "u"},
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    ) as stream:
        assert stream.get_final_text() == REPLY
    assert engine.last_prompt.endswith(
        "[system]Code.[user]Hello[assistant]<tool_call>weather{}</tool_call>"
        "[tool]Error: No[user]Go on[assistant]"
    )


def test_count_tokens(claude, engine):
    asked = {"model": NAME, "messages": HELLO, "tools": TOOLS, "system": "Hi"}
    count = claude.messages.count_tokens(**asked).input_tokens
    assert not engine.requests
    claude.messages.create(max_tokens=1, **asked)
    assert count == len(engine.last_prompt)


@pytest.mark.parametrize(
    ("parameters", "status", "words"),
    [
        ({"system": "x" * CONTEXT}, 400, "prompt is too long"),
        ({"stop_sequences": ["a"] * 65}, 400, "stop_sequences"),
        ({"tools": [{"name": "no_schema"}]}, 400, "tools[0].input_schema"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, 400, "tool_choice"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400, "content[0]"),
    ],
)
def test_refusals(ask, parameters, status, words):
    with pytest.raises(anthropic.APIStatusError) as caught:
        ask(**parameters)
    error = anthropic.types.ErrorResponse.model_validate({"request_id": None} | caught.value.body)
    assert caught.value.status_code == status
    assert words in error.error.message


def test_a_failure_names_the_layer(ask, engine):
    engine.fault = "Layer 3 gave NaN."
    with pytest.raises(anthropic.APIStatusError, match="Layer 3") as caught:
        ask()
    assert caught.value.body["error"]["type"] == "api_error"
