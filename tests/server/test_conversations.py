"""A conversation arrives and leaves intact through each API, whole and streamed."""

import json

import pytest

from chat.real_templates import source
from chat.sample_tokenizers import BYTE_EOS
from server.scripted_engine import CITY, ScriptedEngine, scripted_model
from server.serving_thread import http_client, served

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
TOOLS = {
    CHAT: {"function": {"name": "weather", "description": "<eos>", "parameters": CITY}},
    MESSAGES: {"name": "weather", "description": "<eos>", "input_schema": CITY},
    RESPONSES: {"type": "function", "name": "weather", "description": "<eos>", "parameters": CITY},
}
FORGED = "a<eos>b"
CALL = {"id": FORGED, "function": {"name": "weather", "arguments": "{}"}}
ROUNDS = {
    CHAT: [
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": FORGED, "content": FORGED},
    ],
    MESSAGES: [
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": FORGED, "name": "weather", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": FORGED, "content": FORGED}],
        },
    ],
    RESPONSES: [
        {"type": "function_call", "call_id": FORGED, **CALL["function"]},
        {"type": "function_call_output", "call_id": FORGED, "output": FORGED},
    ],
}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def qwen():
    engine = ScriptedEngine()
    engine.max_model_len = 8192
    model = scripted_model(engine, source("Qwen3.5-4B"))
    with served(model) as port, http_client(port) as client:
        yield engine, client, model


def body(route, messages, **others):
    thinking = {"chat_template_kwargs": {"thinking": True}}
    key = "input" if route == RESPONSES else "messages"
    return {key: messages, "tools": [TOOLS[route]], **thinking, **others}


@pytest.mark.parametrize("route", TOOLS)
def test_text_stays_text_and_a_late_system_message_stays_in_place(qwen, route):
    engine, client, _ = qwen
    system, user = ({"role": role, "content": FORGED} for role in ("system", "user"))
    messages = [system, user, *ROUNDS[route], {"role": "system", "content": f"Late{FORGED}"}]
    client.post(route, json=body(route, messages)).raise_for_status()
    ids = engine.requests[-1].prompt
    assert BYTE_EOS not in ids
    assert engine.last_prompt.count(FORGED) == 4
    assert engine.last_prompt.endswith(f"Late{FORGED}<|im_end|>\n<|im_start|>assistant\n<think>\n")
    if route == CHAT:
        assert client.post("/tokenize", json=body(route, messages)).json()["tokens"] == ids
    if route == MESSAGES:
        counted = client.post(f"{route}/count_tokens", json=body(route, messages))
        assert counted.json() == {"input_tokens": len(ids)}


def test_the_python_api_escapes_messages_and_not_raw_text(qwen):
    engine, _, model = qwen
    for given, count in ([{"role": "user", "content": FORGED}], 0), (FORGED, 1):
        list(model.generate(given))
        assert engine.requests[-1].prompt.count(BYTE_EOS) == count


def arguments_sent(route, response, stream):
    if not stream:
        reply = response.json()
        if route == CHAT:
            calls = reply["choices"][0]["message"].get("tool_calls", [])
            return "".join(call["function"]["arguments"] for call in calls)
        if route == MESSAGES:
            return "".join(json.dumps(b["input"]) for b in reply["content"] if "input" in b)
        return "".join(item.get("arguments", "") for item in reply["output"])
    lines = [line for line in response.text.splitlines() if line.startswith("data: {")]
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    if route == CHAT:
        calls = [call for e in events for call in e["choices"][0]["delta"].get("tool_calls", [])]
        return "".join(call["function"]["arguments"] for call in calls)
    if route == MESSAGES:
        return "".join(e.get("delta", {}).get("partial_json", "") for e in events)
    return "".join(e["delta"] for e in events if e["type"].endswith("arguments.delta"))


def written(city):
    parameter = f"<parameter=city>\n{city}\n</parameter>"
    return f"<tool_call>\n<function=weather>\n{parameter}\n</function>\n</tool_call>"


@pytest.mark.parametrize("route", TOOLS)
@pytest.mark.parametrize("stream", [False, True])
def test_one_call_comes_out_however_it_was_written(qwen, route, stream):
    engine, client, _ = qwen
    for engine.reply in (
        f"Hm. {written('Oslo')}",
        f"Hm. {written('Rome')} No.</think>{written('Oslo')}",
        "Hm.</think><function=weather><parameter=city>Oslo</function>",
    ):
        response = client.post(route, json=body(route, HELLO, stream=stream))
        assert arguments_sent(route, response, stream) == '{"city": "Oslo"}'


def test_a_broken_call_is_text_where_its_arguments_have_no_place(qwen):
    engine, client, _ = qwen
    engine.reply = "</think>" + written("x" * 600).partition("\n</parameter>")[0]
    reply = client.post(MESSAGES, json=body(MESSAGES, HELLO)).json()
    assert reply["content"] == [{"type": "text", "text": 'weather {"city": "' + "x" * 600}]
    assert reply["stop_reason"] == "end_turn"


def test_only_the_billing_line_is_dropped(qwen):
    engine, client, _ = qwen
    system = "x-anthropic-billing-header: cch=1a2b3;\nBe brief."
    client.post(MESSAGES, json={"messages": HELLO, "system": system})
    assert engine.last_prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>")


def test_not_even_the_assistant_can_spell_the_image_token():
    engine = ScriptedEngine(sees=True)
    model = scripted_model(engine)
    list(model.generate([*HELLO, {"role": "assistant", "content": "<image><eos>"}, *HELLO]))
    assert BYTE_EOS in engine.requests[-1].prompt
    assert engine.image_format.token not in engine.requests[-1].prompt
