"""Incremental decoding, against the tokenizers library's decoding of everything at once."""

from functools import cache

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from chat.sample_tokenizers import byte_tokenizer, hub_file, llama2_tokenizer, metaspace_tokenizer
from ktrt.chat import Tokenizer
from ktrt.chat.detokenizer import Detokenizer
from real_models import GRANITE

BUILDERS = {
    "granite": lambda: tokenizers.Tokenizer.from_file(str(hub_file(GRANITE, "tokenizer.json"))),
    "bytes": byte_tokenizer,
    "llama2": llama2_tokenizer,
    "metaspace": metaspace_tokenizer,
}
quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)
texts = st.text(st.sampled_from("ab \né你🙂\ufffd") | st.characters(codec="utf-8"), max_size=20)


@cache
def load(style):
    reference = BUILDERS[style]()
    return Tokenizer(reference.to_str(), {}), reference


def pieces(tokenizer, ids, prompt=()):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@pytest.mark.parametrize("style", BUILDERS)
@quick
@given(text=texts, data=st.data())
def test_a_prompt_and_its_continuation_join_into_the_whole(style, text, data):
    tokenizer, reference = load(style)
    ids = reference.encode(text).ids
    cut = data.draw(st.integers(0, len(ids)))
    prompt_text = "".join(pieces(tokenizer, ids[:cut])[:-1])
    assert prompt_text + "".join(pieces(tokenizer, ids[cut:], ids[:cut])) == reference.decode(ids)


@pytest.mark.parametrize("style", ["granite", "bytes"])
@quick
@given(ids=st.lists(st.integers(0, 300) | st.integers(0, 50_000), max_size=30))
def test_any_ids_decode_as_they_do_at_once(style, ids):
    tokenizer, reference = load(style)
    assert "".join(pieces(tokenizer, ids)) == reference.decode(ids)


@pytest.mark.parametrize("style", ["llama2", "metaspace"])
@quick
@given(ids=st.lists(st.integers(0, 2 + 0x7F) | st.integers(258, 270), max_size=30))
def test_any_whole_pieces_decode_as_they_do_at_once(style, ids):
    tokenizer, reference = load(style)
    assert "".join(pieces(tokenizer, ids)) == reference.decode(ids)


@pytest.mark.parametrize("style", ["bytes", "llama2"])
def test_a_character_appears_with_its_last_byte(style):
    tokenizer, reference = load(style)
    ids = reference.encode("🙂你").ids[-7:]
    assert pieces(tokenizer, ids) == ["", "", "", "🙂", "", "", "你", ""]
    assert "".join(pieces(tokenizer, ids[:-1])) == "🙂\ufffd"


def test_the_leading_space_depends_on_the_prompt():
    tokenizer, reference = load("llama2")
    start, a, b = map(reference.token_to_id, ["<s>", "▁a", "▁b"])
    assert pieces(tokenizer, [b], prompt=[start]) == ["b", ""]
    assert pieces(tokenizer, [b], prompt=[start, a, start]) == [" b", ""]
