"""Writes the tokenizer.json that a GGUF's vocabulary was made from."""

import json
from collections.abc import Sequence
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
    readers = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4}
    if kind not in readers:
        raise needs_config(header, f"{PREFIX}model = {kind!r:.80} is not implemented")
    for name in _NOT_IMPLEMENTED:
        if header.metadata.get(PREFIX + name, False) is not False:
            raise needs_config(header, f"{PREFIX}{name} is not implemented")
    parts = readers[kind](vocabulary)
    whole = {"version": "1.0", "added_tokens": _added_tokens(vocabulary), **parts}
    return json.dumps(whole, ensure_ascii=False, separators=(",", ":"))


def _byte_level(vocabulary: Vocabulary) -> _Json:
    header, ids = vocabulary.header, vocabulary.ids()
    name = header.get(f"{PREFIX}pre", str, "default")
    if name == "default":
        raise needs_config(header, f"{PREFIX}pre does not say how text is cut before BPE")
    if (pre := find_pretokenizer(name, vocabulary.tokens)) is None:
        raise needs_config(header, f"the pre-tokenizer {name!r:.80} ({PREFIX}pre) is unknown")
    return {
        "normalizer": {"type": "NFC"} if vocabulary.setting("normalizer.nfc", pre.nfc) else None,
        "post_processor": _added_ends(vocabulary, vocabulary.setting("add_bos_token", pre.add_bos)),
        **pre.byte_level_bpe(ids, _listed_merges(vocabulary, ids)),
    }


def _listed_merges(vocabulary: Vocabulary, ids: dict[str, int]) -> list[list[str]]:
    header = vocabulary.header
    if f"{PREFIX}merges" not in header.metadata and any(
        len(vocabulary.tokens[index]) > 1 for index in vocabulary.of_type(TokenType.NORMAL)
    ):
        raise needs_config(header, f"it lacks {PREFIX}merges")
    merges = [merge.split(" ") for merge in vocabulary.strings("merges")]
    for pair in merges:
        if len(pair) != 2 or not (pair[0] in ids and pair[1] in ids and "".join(pair) in ids):
            raise needs_config(header, f"the merge {' '.join(pair)!r:.80} is not of its tokens")
    return merges


def _gemma4(vocabulary: Vocabulary) -> _Json:
    """The model needs its BOS, though early files say otherwise."""
    merges = _listed_merges(vocabulary, vocabulary.ids())
    return _pieces(vocabulary, [], "never", merges, add_bos=True)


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
    add_bos = vocabulary.setting("add_bos_token", True)
    return _pieces(vocabulary, normalizers, scheme, _merges_by_score(vocabulary), add_bos)


def _pieces(
    vocabulary: Vocabulary,
    normalizers: list[_Json],
    scheme: str | None,
    merges: Sequence[Sequence[str]],
    add_bos: bool,
) -> _Json:
    """BPE on characters, with a mark for the space, and bytes for what has no token."""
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
        "post_processor": _added_ends(vocabulary, add_bos),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": vocabulary.tokens[unknown[0]] if unknown else None,
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": vocabulary.ids(),
            "merges": merges,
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
    for role, is_added in (("bos", add_bos), ("eos", vocabulary.setting("add_eos_token", False))):
        index = vocabulary.special_id(role)
        if index is not None and is_added:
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
