"""Writes the tokenizer.json that a GGUF's vocabulary was made from."""

import json
from typing import Any

from gguf import TokenType

from ktconvert.sources.gguf.cursor import damaged
from ktconvert.sources.gguf.vocabulary import PREFIX, Vocabulary, needs_config
from ktconvert.sources.pretokenizers import added_token, find_pretokenizer

_Json = dict[str, Any]

_SPACE = "▁"
_MAX_PIECE_LETTERS = 512  # SentencePiece's own limit.
_NOT_IMPLEMENTED = (
    "normalizer.lowercase",
    "normalizer.strip_accents",
    "precompiled_charsmap",
    "remove_extra_whitespaces",
)


def tokenizer_json(vocabulary: Vocabulary) -> str:
    header = vocabulary.header
    kind = header.get(f"{PREFIX}model", str)
    if not vocabulary.tokens:
        raise needs_config(header, "it holds no tokenizer")
    if kind not in ("gpt2", "llama"):
        raise needs_config(header, f"{PREFIX}model = {kind!r:.80} is not implemented")
    for name in _NOT_IMPLEMENTED:
        if header.metadata.get(PREFIX + name, False) is not False:
            raise needs_config(header, f"{PREFIX}{name} is not implemented")
    parts = _byte_level(vocabulary) if kind == "gpt2" else _sentencepiece(vocabulary)
    whole = {"version": "1.0", "added_tokens": _added_tokens(vocabulary), **parts}
    return json.dumps(whole, ensure_ascii=False, separators=(",", ":"))


def _byte_level(vocabulary: Vocabulary) -> _Json:
    header, ids = vocabulary.header, vocabulary.ids()
    name = header.get(f"{PREFIX}pre", str, "default")
    if name == "default":
        raise needs_config(header, f"{PREFIX}pre does not say how text is cut before BPE")
    if (pre := find_pretokenizer(name, vocabulary.tokens)) is None:
        raise needs_config(header, f"the pre-tokenizer {name!r:.80} ({PREFIX}pre) is unknown")
    if f"{PREFIX}merges" not in header.metadata and any(
        len(vocabulary.tokens[index]) > 1 for index in vocabulary.of_type(TokenType.NORMAL)
    ):
        raise needs_config(header, f"it lacks {PREFIX}merges")
    merges = [merge.split(" ") for merge in vocabulary.strings("merges")]
    for pair in merges:
        if len(pair) != 2 or not (pair[0] in ids and pair[1] in ids and "".join(pair) in ids):
            raise needs_config(header, f"the merge {' '.join(pair)!r:.80} is not of its tokens")
    return {
        "normalizer": {"type": "NFC"} if vocabulary.setting("normalizer.nfc", pre.nfc) else None,
        "post_processor": _added_ends(vocabulary, pre.add_bos),
        **pre.byte_level_bpe(ids, merges),
    }


def _sentencepiece(vocabulary: Vocabulary) -> _Json:
    header = vocabulary.header
    normalizers: list[_Json] = (
        [{"type": "NFC"}] if vocabulary.setting("normalizer.nfc", False) else []
    )
    # Older tokenizers put a space before each run of text, even one that starts with a space.
    scheme = header.get(f"{PREFIX}metaspace.prepend_scheme", str)
    if scheme not in (None, "always", "first", "never"):
        raise needs_config(header, f"{PREFIX}metaspace.prepend_scheme = {scheme!r:.80} is unknown")
    if not vocabulary.setting("add_space_prefix", True):
        scheme = "never"
    if scheme is None:
        normalizers.append({"type": "Prepend", "prepend": _SPACE})
    decoders: list[_Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if scheme != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = vocabulary.of_type(TokenType.UNKNOWN)
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": _SPACE,
            "prepend_scheme": scheme or "never",
            "split": False,
        },
        "post_processor": _added_ends(vocabulary, add_bos=True),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": vocabulary.tokens[unknown[0]] if unknown else None,
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": vocabulary.ids(),
            "merges": _merges_by_score(vocabulary),
        },
    }


def _merges_by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the pair whose result scores highest, and of equals the leftmost.

    Equals are runs of spaces. Growing the longest one first comes to the same.
    """
    scores, normal = vocabulary.numbers("scores"), vocabulary.of_type(TokenType.NORMAL)
    if scores is None or len({scores[index] for index in normal}) == 1:
        raise needs_config(vocabulary.header, f"{PREFIX}scores does not give the order of merges")
    pieces = {vocabulary.tokens[index]: scores[index] for index in normal}
    if max(map(len, pieces), default=0) > _MAX_PIECE_LETTERS:
        raise damaged(vocabulary.header.path, f"a token has over {_MAX_PIECE_LETTERS} letters")
    ranked = sorted(
        (-score, -cut, piece[:cut], piece[cut:])
        for piece, score in pieces.items()
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    )
    return [(left, right) for _, _, left, right in ranked]


def _added_tokens(vocabulary: Vocabulary) -> list[_Json]:
    added = vocabulary.of_type(TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    tokens, types = vocabulary.tokens, vocabulary.types
    return [added_token(i, tokens[i], types[i] != TokenType.USER_DEFINED) for i in added]


def _added_ends(vocabulary: Vocabulary, add_bos: bool) -> _Json | None:
    """Gives the post-processor that adds BOS and EOS to a plain prompt."""
    added: _Json = {}
    for role, default in (("bos", add_bos), ("eos", False)):
        index = vocabulary.special_id(role)
        if index is not None and vocabulary.setting(f"add_{role}_token", default):
            added[role] = {"id": role, "ids": [index], "tokens": [vocabulary.tokens[index]]}

    def template(sequence: str) -> list[_Json]:
        names = [name for name in ("bos", sequence, "eos") if name in (sequence, *added)]
        return [
            {"SpecialToken" if n in added else "Sequence": {"id": n, "type_id": 0}} for n in names
        ]

    if not added:
        return None
    return {
        "type": "TemplateProcessing",
        "single": template("A"),
        "pair": template("A") + template("B"),
        "special_tokens": added,
    }
