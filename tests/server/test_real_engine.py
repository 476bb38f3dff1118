"""The server on a tiny model, against transformers."""

import json
import re

import numpy as np
import openai
import pytest
import tokenizers
import torch

import tiny_models
from chat.sample_images import image_part, noise, saved
from ktrt.loading import Settings, load_model
from server.scripted_engine import BYTES, TEMPLATE
from server.serving_thread import anthropic_client, http_client, openai_client, served

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's completions.

NAME = "tiny"
HELLO = [{"role": "user", "content": "Hello"}]
# In bf16 only keys and values are rounded: 2^-11, ten times, adding in squares. That is the median
# error of a row, and the worst value among hundreds of rows is within ten times it.
TOLERANCE = 10 * 2**-11 * np.sqrt(10)
# So few values that a random model soon ends.
SCHEMA = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "华氏"]}},
    "required": ["unit"],
    "additionalProperties": False,
}
FITTING = [{"unit": "C"}, {"unit": "华氏"}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def port(tiny_pack, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "hermes.jinja"
    template.write_text(TEMPLATE)
    pack = tiny_pack("granitemoe", "bf16")
    with load_model(pack, Settings(threads=1), NAME, template) as model, served(model) as port:
        yield port


@pytest.fixture(scope="module")
def client(port):
    with openai_client(port) as client:
        yield client


@pytest.fixture(scope="module")
def reference(tiny):
    return tiny("granitemoe")[0]


def log_softmax(reference, tokens):
    return torch.tensor(tiny_models.logits(reference, tokens)).log_softmax(-1).numpy()


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_loglikelihood_as_lm_evaluation_harness_asks_for_it(client, reference, max_tokens):
    prompts = [tiny_models.random_tokens(count, count) for count in (1, 9, 150)]
    asked = {"temperature": 0, "max_tokens": max_tokens, "logprobs": 1, "seed": 1234, "echo": True}
    for _ in range(2):  # The second time, the prompts are in the prefix cache.
        reply = client.completions.create(model=NAME, prompt=prompts, **asked)
        for prompt, choice in zip(prompts, reply.choices, strict=True):
            expected, found = log_softmax(reference, prompt), choice.logprobs
            rows = len(prompt) - 1 + max_tokens
            chosen = [*prompt[1:], expected[-1].argmax()][:rows]
            assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
            values = [expected[row, token] for row, token in enumerate(chosen)]
            assert found.token_logprobs[1:] == pytest.approx(values, abs=TOLERANCE)
            best = [max(top.values()) for top in found.top_logprobs[1:]]
            assert best == pytest.approx(expected.max(axis=1)[:rows], abs=TOLERANCE)


def test_a_streamed_echo_is_the_whole_one(client):
    asked = {"model": NAME, "prompt": "aé b", "temperature": 0, "logprobs": 2, "echo": True}
    [whole] = client.completions.create(**asked).choices
    chunks = [chunk.choices[0] for chunk in client.completions.create(**asked, stream=True)]
    assert whole.logprobs.text_offset[:6] == [0, 1, 1, 2, 3, 4]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    for name, values in whole.logprobs.to_dict().items():
        assert [v for c in chunks if c.logprobs for v in getattr(c.logprobs, name)] == values


def test_chat_logprobs(client, reference):
    asked = {"model": NAME, "messages": HELLO, "temperature": 0, "max_tokens": 5}
    asked |= {"logprobs": True, "top_logprobs": 3}
    found = client.chat.completions.create(**asked).choices[0].logprobs.content
    tokens = BYTES.encode("[user]Hello[assistant]").ids
    assert len(found) == 5
    for entry in found:
        expected = log_softmax(reference, tokens)[-1]
        top = [likely.logprob for likely in entry.top_logprobs]
        assert top == pytest.approx(np.sort(expected)[:-4:-1], abs=TOLERANCE)
        assert (entry.logprob, entry.bytes) == (top[0], entry.top_logprobs[0].bytes)
        tokens.append(int(expected.argmax()))
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**asked, stream=True)]
    assert [entry for c in chunks if c.logprobs for entry in c.logprobs.content] == found


def test_embeddings(port, client, reference):
    texts = ["a", "Hello, 世界", "x" * 70] * 12  # More than go to the engine at once.
    with torch.inference_mode():
        states = [reference.model(torch.tensor([BYTES.encode(t).ids]))[0][0, -1] for t in texts[:3]]
    expected = torch.nn.functional.normalize(torch.stack(states * 12)).numpy()
    packed = client.embeddings.create(model=NAME, input=texts)  # The client asks for base64.
    plain = client.embeddings.create(model=NAME, input=texts, encoding_format="float")
    with http_client(port) as http:
        ollama = http.post("/api/embed", json={"input": texts, "keep_alive": "5m"}).json()
        long = {"input": "x" * 1100}
        assert http.post("/api/embed", json=long).json()["prompt_eval_count"] == 1024
        assert "1100" in http.post("/api/embed", json=long | {"truncate": False}).json()["error"]
    assert tiny_models.row_errors(np.array(ollama["embeddings"]), expected).max() < TOLERANCE
    for reply in (packed, plain):
        assert [entry.embedding for entry in reply.data] == ollama["embeddings"]
        assert reply.usage.prompt_tokens == len("".join(texts).encode())
    with pytest.raises(openai.BadRequestError, match="72"):
        client.embeddings.create(model=NAME, input="a", dimensions=8)


def test_a_second_turn_is_cached(client):
    messages = [{"role": "user", "content": "Once upon a time. " * 20}]
    first = client.chat.completions.create(model=NAME, messages=messages, max_tokens=1)
    messages += [{"role": "assistant", "content": "Yes"}, *HELLO]
    second = client.chat.completions.create(model=NAME, messages=messages, max_tokens=1)
    assert first.usage.prompt_tokens_details.cached_tokens < 10
    assert second.usage.prompt_tokens_details.cached_tokens > 300


def test_a_random_model_is_held_to_a_schema_in_each_api(port, client):
    named = {"name": "reading", "schema": SCHEMA}
    common = {"model": NAME, "extra_body": NO_THINKING | {"seed": 0}}
    chat = client.chat.completions.create(
        messages=HELLO, n=4, response_format={"type": "json_schema", "json_schema": named}, **common
    )
    response = client.responses.create(
        input="Hello", text={"format": {"type": "json_schema", **named}}, **common
    )
    message = anthropic_client(port).messages.create(
        messages=HELLO,
        max_tokens=900,
        output_config={"format": {"type": "json_schema", "schema": SCHEMA}},
        **common,
    )
    texts = [choice.message.content for choice in chat.choices]
    for text in (*texts, response.output_text, message.content[0].text):
        assert json.loads(text) in FITTING


def test_a_random_model_is_made_to_call_in_each_api(port, client):
    functions = [{"name": name, "parameters": SCHEMA} for name in "ab"]
    common = {"model": NAME, "extra_body": NO_THINKING | {"seed": 0}}
    [choice] = client.chat.completions.create(
        messages=HELLO,
        tools=[{"type": "function", "function": function} for function in functions],
        tool_choice="required",
        parallel_tool_calls=False,
        **common,
    ).choices
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert json.loads(call.function.arguments) in FITTING
    [item] = client.responses.create(
        input="Hello",
        tools=[{"type": "function", **function} for function in functions],
        tool_choice={"type": "function", "name": "b"},
        **common,
    ).output
    assert (item.name, json.loads(item.arguments) in FITTING) == ("b", True)
    message = anthropic_client(port).messages.create(
        messages=HELLO,
        max_tokens=900,
        tools=[{"name": name, "input_schema": SCHEMA} for name in "ab"],
        tool_choice={"type": "tool", "name": "a"},
        **common,
    )
    assert [(block.name, block.input in FITTING) for block in message.content] == [("a", True)]


def test_reasoning_ends_at_its_budget_and_the_schema_still_holds(port):
    message = anthropic_client(port).messages.create(
        model=NAME,
        messages=HELLO,
        max_tokens=200,
        thinking={"type": "enabled", "budget_tokens": 20},
        output_config={"format": {"type": "json_schema", "schema": SCHEMA}},
        extra_body={"seed": 0, "chat_template_kwargs": {"always_thinks": True}},
    )
    thinking, text = message.content
    assert 5 < len(thinking.thinking) <= 21  # A token is a byte.
    assert json.loads(text.text) in FITTING


def test_a_bad_schema_is_refused_under_its_own_name(client):
    bad = {"type": "json_schema", "name": "bad", "schema": {"type": "colour"}}
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(model=NAME, input="Hello", text={"format": bad})
    assert caught.value.param == "text.format"


def test_images_agree_with_transformers_and_the_cache_tells_them_apart(tiny, tiny_pack):
    reference, folder = tiny("glm_ocr")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))

    words = "What does this picture show?"

    def ask(client, *images):
        question = {"type": "text", "text": words}
        parts = [part for image in images for part in (image_part(saved(image)), question)]
        messages = [{"role": "user", "content": parts}]
        reply = client.chat.completions.create(
            model=NAME, messages=messages, temperature=0, max_tokens=6, logprobs=True
        )
        inputs = tiny_models.image_processor()(images, return_tensors="pt")
        counts = (inputs["image_grid_thw"].prod(-1) // 4).tolist()
        runs = (f"<|begin_of_image|>{'<|image|>' * n}<|end_of_image|>{words}" for n in counts)
        tokens = tokenizer.encode(f"<user>{''.join(runs)}<end><assistant>").ids
        assert reply.usage.prompt_tokens == len(tokens)
        assert len(reply.choices[0].logprobs.content) == 6
        for found in reply.choices[0].logprobs.content:
            logits = tiny_models.logits(reference, tokens, **inputs)[-1].astype(float)
            expected = logits.max() - np.logaddexp.reduce(logits)
            assert found.logprob == pytest.approx(expected, abs=TOLERANCE)
            tokens.append(int(logits.argmax()))
        text = tokenizer.decode(tokens[reply.usage.prompt_tokens :])
        assert reply.choices[0].message.content == text
        return reply.usage.prompt_tokens_details.cached_tokens

    first, second, third = noise(300, 200), noise(150, 170, 1), noise(20, 90, 2)
    pack = tiny_pack("glm_ocr", "bf16")
    with (
        load_model(pack, Settings(threads=1), NAME) as model,
        served(model) as port,
        openai_client(port) as client,
    ):
        assert ask(client, first, second, third) == 0
        same = ask(client, first, second, third)
        other_second = ask(client, first, noise(150, 170, 3), third)
        other_first = ask(client, noise(300, 200, 4), second, third)
    # The first image has tokens 7 to 46, and the second 77 to 106. Whole pages are cached.
    assert other_first <= 7 < 47 <= other_second <= 77 < 107 <= same


@pytest.mark.parametrize(
    ("given", "pattern"),
    [
        ({"grammar": 'root ::= "a" [0-9]{2} "é"'}, r"a\d\dé"),
        ({"ebnf": 'root ::= "x" | "y"'}, "x|y"),
        ({"guided_regex": "[a-c]{3}"}, "[a-c]{3}"),
        ({"guided_choice": ["no", "(yes"]}, r"no|\(yes"),
        ({"structured_outputs": {"choice": ["no"]}}, "no"),
        ({"json_schema": json.dumps({"enum": [1, 22]})}, "1|22"),
    ],
    ids=str,
)
def test_each_servers_grammars_hold(port, given, pattern):
    with http_client(port) as http:
        chat = http.post("/chat/completions", json={"messages": HELLO} | NO_THINKING | given)
        native = http.post("/completion", json={"prompt": "a"} | given)
    assert re.fullmatch(pattern, chat.json()["choices"][0]["message"]["content"].strip())
    assert re.fullmatch(pattern, native.json()["content"].strip())


def test_dry_breaks_a_loop(port):
    [a] = BYTES.encode("a").ids
    body = {"prompt": "b", "n_predict": 30, "temperature": 0, "logit_bias": [[a, 50]]}
    with http_client(port) as http:
        assert http.post("/completion", json=body).json()["content"] == "a" * 30
        dry = http.post("/completion", json=body | {"dry_multiplier": 5}).json()["content"]
    assert "aaa" in dry
    assert "a" * 12 not in dry


def test_timings_count_what_was_computed(port):
    body = {"prompt": "timed " * 25, "n_predict": 5, "ignore_eos": True}
    with http_client(port) as http:
        for cached in 0, 128:
            response = http.post("/completion", json=body)
            timings = response.json()["timings"]
            counts = timings["cache_n"], timings["prompt_n"], timings["predicted_n"]
            assert counts == (cached, 150 - cached, 5)
            spans = timings["prompt_ms"], timings["predicted_ms"]
            assert 0 < min(spans) < sum(spans) < response.elapsed.total_seconds() * 1000
