"""Token ids and rendered templates, against transformers."""

from functools import cache

import pytest
from transformers import PreTrainedTokenizerFast

from chat.sample_tokenizers import (
    byte_tokenizer,
    hub_config,
    hub_file,
    hub_special_tokens,
    llama2_tokenizer,
)
from ktformats.errors import InputError
from ktrt.chat import ChatTemplate, Tokenizer
from real_models import GRANITE, SMOLLM

TEXTS = [
    "",
    "Hello, world! It's 2024-12-31; pi is 3.14159.",
    "  two spaces\n\n\tand a tab \r\n",
    "def f(x):\n    return x ** 2  # café",
    "你好，世界 🙂👩‍👩‍👧 नमस्ते",
    "<|im_start|>user<|im_end|> <|start_of_role|>x<|end_of_text|>",
]
USER = {"role": "user", "content": "What is <b>2 & 2</b>? 你好"}
CONVERSATIONS = [
    [USER],
    [{"role": "system", "content": "Be brief."}, USER],
    [USER, {"role": "assistant", "content": " 4\n"}, USER],
]


@cache
def load(repository):
    path = hub_file(repository, "tokenizer.json")
    ours = Tokenizer(path.read_text("utf-8"), hub_special_tokens(repository))
    # AutoTokenizer would swap the file's pre-tokenizer for GPT-2's, losing SmolLM2's digit rule.
    return ours, PreTrainedTokenizerFast.from_pretrained(path.parent)


@pytest.mark.parametrize("repository", [GRANITE, SMOLLM])
@pytest.mark.parametrize("text", TEXTS)
def test_ids_match_transformers(repository, text):
    ours, theirs = load(repository)
    assert ours.encode(text) == theirs.encode(text)


@pytest.mark.parametrize("repository", [GRANITE, SMOLLM])
@pytest.mark.parametrize("messages", CONVERSATIONS)
def test_chat_prompts_match_transformers(repository, messages):
    ours, theirs = load(repository)
    template = ChatTemplate(hub_config(repository)["chat_template"], hub_special_tokens(repository))
    text = template.render(messages)
    assert text == theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert ours.encode(text, add_special_tokens=False) == expected


@pytest.mark.parametrize("add_special_tokens", [True, False])
def test_saved_truncation_and_padding_are_off(add_special_tokens):
    saved = llama2_tokenizer()
    expected = saved.encode("a b ab", add_special_tokens=add_special_tokens).ids
    saved.enable_truncation(2)
    saved.enable_padding(length=32)
    assert Tokenizer(saved.to_str(), {}).encode("a b ab", add_special_tokens) == expected


def test_a_named_token_is_never_split():
    theirs = PreTrainedTokenizerFast(tokenizer_object=llama2_tokenizer(), eos_token="ab")
    ours = Tokenizer(llama2_tokenizer().to_str(), {"eos_token": "ab"})
    assert ours.encode("b ab a") == theirs.encode("b ab a")


def test_a_damaged_tokenizer_file_is_named():
    with pytest.raises(InputError, match=r"tokenizer\.json"):
        Tokenizer("{", {})


@pytest.mark.parametrize(
    "source",
    [
        "  {% for m in messages %}\n  {{ m.role }}\n  {% endfor %}\n{{ eos_token }}\n",
        "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}"
        "{{ m.role }}{% break %}{% endfor %}",
        "{{ messages | tojson }}{{ messages | tojson(indent=2, sort_keys=true) }}",
        "{{ messages | tojson(ensure_ascii=true, separators=(',', ':')) }}",
        "{% set x = 1 %}{% for m in messages %}{% generation %}\n{% set x = 2 %}"
        "{{ loop.index }}{{ m.content }}{% endgeneration %}{{ x }}{% endfor %}",
        "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}"
        "{% endfor %}{{ ns.n }}",
        "{{ dict(a=1) }} {{ dict.fromkeys(['b', 'c']) | list }} {{ namespace({'d': 2}).d }}",
        "{{ strftime_now('%Y') }} {{ tools is none }} {{ documents is none }} {{ bos_token }}",
    ],
)
def test_the_dialect_matches_transformers(source):
    theirs = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), eos_token="<eos>")
    expected = theirs.apply_chat_template(
        CONVERSATIONS[2], chat_template=source, add_generation_prompt=True, tokenize=False
    )
    assert ChatTemplate(source, {"eos_token": "<eos>"}).render(CONVERSATIONS[2]) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ dict.clear(messages[0]) }}", "clear"),
        ("{{ namespace(_private=1) }}", "unsafe"),
        ("{% set ns = namespace() %}{% set ns._private = 1 %}", "unsafe"),
        ("\n{% if %}", "line 2"),
    ],
)
def test_template_errors_are_input_errors(source, cause):
    with pytest.raises(InputError, match=cause):
        ChatTemplate(source, {}).render([USER])
