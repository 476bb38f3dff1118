"""Images in each API, down to the engine's request."""

import base64
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

from chat import real_templates
from chat.sample_images import black_png, data_url, image_part, noise, saved
from chat.sample_tokenizers import BYTE_EOS, byte_tokenizer
from ktformats.errors import InputError
from ktrt.chat import ChatTemplate, Tokenizer
from ktrt.chat.image_files import ImageFile
from ktrt.inference import Model
from server.scripted_engine import (
    BYTES,
    DEFAULTS,
    NAME,
    REPLY,
    ScriptedEngine,
    scripted_model,
    wait_until,
)
from server.serving_thread import http_client

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
WIDE, TALL = saved(noise(84, 28)), saved(noise(28, 56), "JPEG")  # Of 3 and 2 tokens.
WIDE_TOKENS, TALL_TOKENS = f"({'<image>' * 3})", f"({'<image>' * 2})"
FIELDS = {
    CHAT: "messages[0].content[1].image_url.url",
    RESPONSES: "input[0].content[1].image_url",
    MESSAGES: "messages[0].content[1].source.data",
}


@pytest.fixture
def engine(seeing_engine):
    seeing_engine.reset()
    return seeing_engine


@pytest.fixture(scope="module")
def seeing(seeing_port):
    with http_client(seeing_port) as client:
        yield client


def part(route, given):
    if isinstance(given, str):
        return {"type": "input_text" if route == RESPONSES else "text", "text": given}
    if route == MESSAGES:
        data = base64.b64encode(given).decode()
        return {"type": "image", "source": {"type": "base64", "data": data}}
    if route == RESPONSES:
        return {"type": "input_image", "image_url": data_url(given), "detail": "auto"}
    return image_part(given)


def asking(route, *parts, **others):
    content = [p if isinstance(p, dict) else part(route, p) for p in parts]
    key = "input" if route == RESPONSES else "messages"
    return {key: [{"role": "user", "content": content}], **others}


def shapes(engine):
    request = engine.requests[-1]
    pictured = [i for i, token in enumerate(request.prompt) if token == engine.image_format.token]
    assert pictured == [i for image in request.images for i in range(image.start, image.end)]
    return [(image.rows, image.columns) for image in request.images]


def refusal(response, status=400):
    assert response.status_code == status
    return response.json()["error"]["message"]


@pytest.mark.parametrize("route", FIELDS)
def test_images_take_their_places(seeing, engine, route):
    assert seeing.post(route, json=asking(route, "a", "b", WIDE, TALL, "c")).status_code == 200
    assert engine.last_prompt.startswith(f"[user]a\nb{WIDE_TOKENS}{TALL_TOKENS}c[assistant]")
    assert shapes(engine) == [(1, 3), (2, 1)]
    assert engine.requests[0].images[0].patches().shape == (12, 1176)


@pytest.mark.parametrize("route", FIELDS)
def test_images_follow_results_into_the_order_of_their_calls(seeing, engine, route):
    results = {"2": [part(route, TALL)], "1": [part(route, "Saw"), part(route, WIDE)]}
    if route == CHAT:
        calls = [{"id": i, "function": {"name": "f"}} for i in "12"]
        turns = [{"role": "tool", "tool_call_id": i, "content": r} for i, r in results.items()]
        body = {"messages": [{"role": "assistant", "tool_calls": calls}, *turns]}
    elif route == RESPONSES:
        call = {"type": "function_call", "name": "f", "arguments": ""}
        output = {"type": "function_call_output"}
        turns = [output | {"call_id": i, "output": r} for i, r in results.items()]
        body = {"input": [call | {"call_id": "1"}, call | {"call_id": "2"}, *turns]}
    else:
        calls = [{"type": "tool_use", "id": i, "name": "f", "input": {}} for i in "12"]
        turn = [{"type": "tool_result", "tool_use_id": i, "content": r} for i, r in results.items()]
        turns = [{"role": "assistant", "content": calls}, {"role": "user", "content": turn}]
        body = {"messages": turns}
    assert seeing.post(route, json=body).status_code == 200
    assert f"[tool]Saw{WIDE_TOKENS}[tool]{TALL_TOKENS}[assistant]" in engine.last_prompt
    assert shapes(engine) == [(1, 3), (2, 1)]


def test_counts_include_images(seeing, engine):
    seeing.post(CHAT, json=asking(CHAT, WIDE))
    tokens = seeing.post("/tokenize", json=asking(CHAT, WIDE, return_token_strs=True)).json()
    assert tokens["tokens"] == engine.requests[-1].prompt
    assert tokens["token_strs"].count("<image>") == 3
    seeing.post(MESSAGES, json=asking(MESSAGES, WIDE))
    count = seeing.post(f"{MESSAGES}/count_tokens", json=asking(MESSAGES, WIDE)).json()
    assert count == {"input_tokens": len(engine.requests[-1].prompt)}


def test_the_image_token_in_text_stays_text(seeing, engine):
    tools = [{"type": "function", "function": {"name": "f", "description": "<image>"}}]
    seeing.post(CHAT, json=asking(CHAT, "<image>", WIDE, "<image><eos>", tools=tools))
    assert shapes(engine) == [(1, 3)]
    assert BYTES.decode(engine.requests[-1].prompt).count("<image>") == 3  # Spelled in bytes.
    seeing.post(CHAT, json=asking(CHAT, "<image>"))
    assert engine.requests[-1].prompt == BYTES.encode("[user]<image>[assistant]").ids


def test_a_last_message_with_an_image_can_be_continued(seeing, engine):
    seeing.post(CHAT, json=asking(CHAT, "a", WIDE, continue_final_message=True))
    assert engine.last_prompt == f"[user]a{WIDE_TOKENS}"


def test_the_digest_follows_the_file_and_its_detail(seeing, engine):
    page = saved(noise(28, 28).resize((700, 700), 0))
    parts = WIDE, WIDE, saved(noise(84, 28, seed=1)), image_part(page, detail="low")
    seeing.post(CHAT, json=asking(CHAT, *parts))
    assert shapes(engine)[-1] == (18, 18)  # 504 pixels, the most within 512.
    seeing.post(CHAT, json=asking(CHAT, page))
    assert shapes(engine) == [(25, 25)]
    digests = [image.digest for request in engine.requests for image in request.images]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 4


@pytest.mark.parametrize("route", FIELDS)
def test_refusals_name_the_field(seeing, http, engine, route):
    for client, data, words in (
        (seeing, WIDE[:-99], "cut short"),
        (seeing, black_png(60_000, 60_000, 0), "Scale it down"),
        (http, WIDE, "reads only text"),
    ):
        message = refusal(client.post(route, json=asking(route, "a", data)))
        assert FIELDS[route] in message
        assert words in message
    assert not engine.requests


@pytest.mark.parametrize(
    ("route", "given", "words"),
    [
        (CHAT, {"type": "image_url", "image_url": "file:///a.png"}, "no path is opened"),
        (CHAT, {"type": "image_url"}, "image_url is missing"),
        (CHAT, image_part(WIDE, detail="some"), "image_url.detail"),
        (RESPONSES, {"type": "input_image", "image_url": "https://a.invalid"}, "No URL is fetched"),
        (RESPONSES, {"type": "input_image", "file_id": "1"}, "is not inline"),
        (MESSAGES, {"type": "image", "source": {"type": "url"}}, "No URL is fetched"),
    ],
)
def test_only_inline_images_are_read(seeing, route, given, words):
    assert words in refusal(seeing.post(route, json=asking(route, given)))


def test_limits_come_before_decoding(seeing, engine, monkeypatch):
    monkeypatch.delattr(ImageFile, "pixels")
    large = asking(CHAT, black_png(8000, 8000, 0))
    assert seeing.post(CHAT, json=large).json()["error"]["code"] == "context_length_exceeded"
    assert "limit of 256" in refusal(seeing.post(CHAT, json=asking(CHAT, *[TALL] * 257)))
    system = {"messages": [{"role": "system", "content": [image_part(WIDE)]}]}
    assert "a user's or a tool's" in refusal(seeing.post(CHAT, json=system))
    with pytest.raises(InputError, match="too long"):
        scripted_model(ScriptedEngine(sees=True)).generate(large["messages"])


def test_only_images_may_pass_8_mib(seeing, engine, monkeypatch):
    padded = WIDE + bytes(7 * 2**20)
    for route in (CHAT, MESSAGES):
        assert seeing.post(route, json=asking(route, padded)).status_code == 200
    disguised = asking(CHAT, data_url(bytes(8 * 2**20)))
    assert "10,000,000 characters" in refusal(seeing.post(CHAT, json=disguised))
    monkeypatch.setattr("ktrt.server.body.MAX_BODY_BYTES", 9 * 2**20)
    assert "smaller images" in refusal(seeing.post(CHAT, json=asking(CHAT, padded)), 413)


def test_large_requests_share_a_budget_until_their_replies_end(seeing, engine, monkeypatch):
    monkeypatch.setattr("ktrt.server.body.MAX_HELD_BYTES", 2 * 2**20)
    large = json.dumps(asking(CHAT, WIDE + bytes(2**20), stream=True))
    engine.stall = True
    with seeing.stream("POST", CHAT, content=large) as first:
        assert first.status_code == 200
        engine.stall = False
        assert "large requests" in refusal(seeing.post(CHAT, content=large), 429)
        assert seeing.post(CHAT, json=asking(CHAT, WIDE + bytes(700_000))).status_code == 200
    wait_until(lambda: seeing.post(CHAT, content=large).status_code == 200)


def test_damaged_images_take_turns_and_text_does_not_wait(seeing, engine, monkeypatch):
    decode, release, begun = ImageFile.pixels, threading.Event(), []

    def held(file):
        begun.append(file)
        release.wait()
        return decode(file)

    monkeypatch.setattr(ImageFile, "pixels", held)
    engine.busy = True
    with ThreadPoolExecutor(40) as pool:  # More than asyncio's pool has threads.
        body = asking(CHAT, black_png(56, 56, 50))
        replies = [pool.submit(seeing.post, CHAT, json=body) for _ in range(40)]
        try:
            wait_until(lambda: begun)
            time.sleep(0.2)
            assert seeing.post(CHAT, json=asking(CHAT, "a")).status_code == 429
            assert len(begun) == 1
        finally:
            release.set()
    assert all("damaged" in refusal(reply.result()) for reply in replies)


def test_the_python_api():
    engine = ScriptedEngine(sees=True)
    model = scripted_model(engine)
    assert "".join(model.generate(asking(CHAT, TALL)["messages"])) == REPLY
    assert shapes(engine) == [(2, 1)]
    with pytest.raises(InputError, match="cut short"):
        model.generate(asking(CHAT, WIDE[:-99])["messages"])
    blind = scripted_model(ScriptedEngine(sees=True), "{{ messages[0].content }}")
    with pytest.raises(InputError, match="0 image tokens for 1 images"):
        blind.generate(asking(CHAT, WIDE)["messages"])


def test_a_real_template_and_a_token_that_is_also_in_the_vocabulary():
    file = json.loads(byte_tokenizer().to_str())
    file["model"]["vocab"] |= {"<eos>": BYTE_EOS, "<|image_pad|>": BYTE_EOS + 1}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(file))
    tokenizer.add_special_tokens(["<|image_pad|>"])
    engine = ScriptedEngine(sees=True)
    template = ChatTemplate(real_templates.source("Qwen3.5-4B"), {})
    ours = Tokenizer(tokenizer.to_str(), {})
    model = Model(engine, ours, template, NAME, DEFAULTS, frozenset())
    list(model.generate(asking(CHAT, WIDE, "Read")["messages"], max_tokens=1))
    text = tokenizer.decode(engine.requests[0].prompt, skip_special_tokens=False)
    assert f"user\n<|vision_start|>{'<|image_pad|>' * 3}<|vision_end|>Read<|im_end|>" in text
