"""Sequence breakers, against a search of each token's text."""

from collections import defaultdict

import pytest

from chat.sample_tokenizers import byte_tokenizer, hub_file, llama2_tokenizer
from ktformats.errors import InputError
from ktrt.chat import Tokenizer
from ktrt.chat.breakers import MAX_BREAKERS, SequenceBreakers
from real_models import SMOLLM


def test_every_token_that_holds_a_breaker_or_ends_with_its_start():
    tokenizer = Tokenizer(hub_file(SMOLLM, "tokenizer.json").read_text("utf-8"), {})
    strings, size = ["\n", ":", '"', "*", "User:", "<|im_end|>", "aab"], 49_160
    expected, shown = defaultdict(set), set(tokenizer.added_tokens.values())
    for token in range(size):
        text = (tokenizer.token_bytes(token, shown=shown) or b"").decode(errors="replace")
        for string in strings:
            if string in text:
                expected[()].add(token)
            for cut in range(1, len(string)):
                if text.endswith(string[:cut]):
                    expected[tuple(tokenizer.encode(string[cut:], False))].add(token)
    breakers = SequenceBreakers(tokenizer, size)
    assert breakers.tokens(strings) == expected
    assert breakers.tokens(["", *strings]) is breakers.tokens(strings[::-1])
    assert breakers.tokens([]) == {}


def test_a_character_of_several_tokens_and_a_long_breaker():
    tokenizer = Tokenizer(byte_tokenizer().to_str(), {})
    breakers = SequenceBreakers(tokenizer, 257)
    for string in ("。a", "a" * 1000):
        head, *tail = tokenizer.encode(string)
        assert breakers.tokens([string]) == {tuple(tail[:20]): {head}}


def test_a_tail_gets_no_space_from_sentencepiece():
    tokenizer = Tokenizer(llama2_tokenizer().to_str(), {})
    found = SequenceBreakers(tokenizer, 266).tokens(["éab"])
    assert tokenizer.token_id("é") in found[tokenizer.token_id("ab"),]


@pytest.mark.parametrize("strings", ["\n", [1], ["\ud800"], ["a"] * (MAX_BREAKERS + 1)])
def test_bad_breakers_are_refused(strings):
    with pytest.raises(InputError) as error:
        SequenceBreakers(Tokenizer(byte_tokenizer().to_str(), {}), 257).tokens(strings)
    assert error.value.field == "dry_sequence_breakers"
