"""Kimi's tiktoken vocabulary, rewritten as a tokenizer.json that gives the same ids."""

import base64
import json
from pathlib import Path
from typing import Any

from ktconvert.sources.pretokenizers import PRETOKENIZERS, added_token
from ktformats.errors import InputError
from ktformats.files import damaged, read_text
from ktrt.chat.tokenizer import BYTE_OF_LETTER

# The file holds only ranks. The pattern and the reserved ids are in the model's Python, which is
# never run, and so they are known here by the name of its class.
_KIMI_CLASS = "TikTokenTokenizer"
_RESERVED_TOKENS = 256
_MAX_TOKEN_BYTES = 1024  # Finding a token's merge takes the square of its length.


def tokenizer_from_ranks(path: Path, settings: dict[str, Any]) -> str:
    """`settings` is the tokenizer_config.json beside `path`."""
    if (named := settings.get("tokenizer_class")) != _KIMI_CLASS:
        raise InputError(
            f"{path} can be read only as Kimi's {_KIMI_CLASS}, and tokenizer_config.json names "
            f"{named!r}. Download that file too, or put a tokenizer.json beside it."
        )
    ranks = _read_ranks(path)
    merges = [pair for token in ranks if (pair := _last_merge(token, ranks))]
    added = _added_tokens(path.with_name("tokenizer_config.json"), settings, ranks)
    parts = PRETOKENIZERS["kimi-k2"].byte_level_bpe(ranks, merges)
    return json.dumps({"version": "1.0", "added_tokens": added, **parts}, ensure_ascii=False)


def _read_ranks(path: Path) -> dict[str, int]:
    """Reads the ranks in order, with each token in the letters of byte-level BPE."""
    letters = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
    ranks = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            encoded, rank = line.split()
            token = base64.b64decode(encoded, validate=True)
            ranks[token.decode("latin-1").translate(letters)] = int(rank)
        except ValueError:
            raise damaged(path, f"line {number} is not a base64 token and its rank") from None
        if not 0 < len(token) <= _MAX_TOKEN_BYTES:
            raise damaged(path, f"line {number} holds a token of {len(token):,} bytes")
    if sorted(ranks.values()) != list(range(len(ranks))) or BYTE_OF_LETTER.keys() - ranks.keys():
        raise damaged(path, "some ranks or single bytes are missing or repeated")
    return dict(sorted(ranks.items(), key=lambda item: item[1]))


def _last_merge(token: str, ranks: dict[str, int]) -> list[str] | None:
    """tiktoken joins whichever neighbours make the lowest rank. Wherever that leads to `token`,
    it takes the same steps as on the token alone, so one merge for each token is exact."""
    pieces, never = list(token), len(ranks)
    joined = [ranks.get(token[at : at + 2], never) for at in range(len(token) - 1)]
    while len(pieces) > 2:
        if (lowest := min(joined)) == never:
            return None
        at = joined.index(lowest)
        pieces[at] += pieces.pop(at + 1)
        del joined[at]
        if at > 0:
            joined[at - 1] = ranks.get(pieces[at - 1] + pieces[at], never)
        if at < len(joined):
            joined[at] = ranks.get(pieces[at] + pieces[at + 1], never)
    return pieces if len(pieces) == 2 else None


def _added_tokens(
    path: Path, settings: dict[str, Any], ranks: dict[str, int]
) -> list[dict[str, Any]]:
    ids = range(len(ranks), len(ranks) + _RESERVED_TOKENS)
    tokens = {str(id): (f"<|reserved_token_{id}|>", True) for id in ids}
    declared = settings.get("added_tokens_decoder")
    if not isinstance(declared, dict):
        raise damaged(path, "it has no added_tokens_decoder to name the special tokens")
    for id, entry in declared.items():
        match entry:
            case {"content": str(text)} if id in tokens and text and text.isprintable():
                tokens[id] = text, entry.get("special") is not False
            case _:
                raise InputError(
                    f"{path}: added token {id[:20]} must have a content and an id from {ids[0]} to "
                    f"{ids[-1]}, after the ranks. Download it and tiktoken.model again."
                )
    # The library would give a repeated token its first id, and renumber all after it.
    texts = {text for text, _ in tokens.values()}
    if len(texts) < len(tokens) or texts & ranks.keys():
        raise damaged(path, "an added token repeats another token")
    return [added_token(int(id), text, special) for id, (text, special) in tokens.items()]
