"""Text to token ids, and each token id to the bytes that it stands for."""

import copy
import re
from collections.abc import Collection

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from ktformats.errors import InputError
from ktrt.chat.escaping import MARK, first_characters

_HIGH_BYTE_TOKEN = re.compile(r"<0x([89A-F][0-9A-F])>", re.IGNORECASE)


# Byte-level BPE spells printable bytes as themselves, and numbers the rest from U+0100.
_UNPRINTABLE = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
BYTE_OF_LETTER = {chr(byte): byte for byte in range(256) if byte not in _UNPRINTABLE}
BYTE_OF_LETTER |= {chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)}


def require_unicode(text: str, field: str) -> None:
    """Refuse lone surrogates, which JSON and Python allow and UTF-8 does not."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text holds a lone surrogate, U+{ord(text[error.start]):04X}. Send valid Unicode.",
            field,
        ) from None


class Tokenizer:
    """A model's tokenizer.json. Safe to share between threads."""

    def __init__(self, tokenizer_json: str, special_tokens: dict[str, str]) -> None:
        try:
            self._backend = tokenizers.Tokenizer.from_str(tokenizer_json)
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"tokenizer.json cannot be read: {error}") from error
        self._backend.no_truncation()
        self._backend.no_padding()

        # As in transformers, a named token is never split, even if the file lists it as ordinary.
        added = self._backend.get_added_tokens_decoder()
        named = {t for t in special_tokens.values() if self._backend.token_to_id(t) is not None}
        self._backend.add_special_tokens(sorted(named - {t.content for t in added.values()}))
        self._special = named | {token.content for token in added.values() if token.special}
        self.special_ids = frozenset(map(self._backend.token_to_id, self._special))

        # Decoders nest in sequences, so asking what one does is simpler than asking what it is.
        self._byte_level = self._join(["Ã", "©"]) == "é"
        self._byte_fallback = self._join(["<0xC3>", "<0xA9>"]) == "é"

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        require_unicode(text, "prompt")
        # Only the batch calls release the GIL, which the engine and the event loop need.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    @property
    def added_tokens(self) -> dict[int, str]:
        return {id: token.content for id, token in self._backend.get_added_tokens_decoder().items()}

    @property
    def normalizer_prepends(self) -> bool:
        normalizer = self._backend.normalizer
        return normalizer is not None and normalizer.normalize_str("a") != "a"

    def for_escaped_text(self, control: Collection[str]) -> "Tokenizer":
        """A twin that drops each `MARK`, and finds `control` tokens only where spelt out exactly.

        The library looks for such tokens first, and normalizes the text between them afterwards.
        """
        own = self._backend
        twin = tokenizers.Tokenizer(own.model)  # The vocabulary is shared, not copied.
        steps = [normalizers.Replace(MARK, ""), own.normalizer]
        twin.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        twin.post_processor, twin.decoder = own.post_processor, own.decoder
        added = [token for _, token in sorted(own.get_added_tokens_decoder().items())]
        twin.add_tokens([_as_spelt(t) if t.content in control else t for t in added])

        cuts = [] if own.pre_tokenizer is None else [own.pre_tokenizer]
        # A token that is in the vocabulary too could be merged from its characters.
        if mergeable := [
            token
            for token in control
            if own.model.token_to_id(token) is not None
            and all(len(cut.pre_tokenize_str(token)) == 1 for cut in cuts)
        ]:
            first = tokenizers.Regex(first_characters(mergeable))
            cuts.append(pre_tokenizers.Split(first, "merged_with_previous"))
        twin.pre_tokenizer = pre_tokenizers.Sequence(cuts)
        copied = copy.copy(self)
        copied._backend = twin
        return copied

    def token_bytes(
        self, token_id: int, starts_text: bool = False, shown: Collection[str] = ()
    ) -> bytes | None:
        """What a token adds to decoded text; None for ids with no token.

        Special tokens give None too, unless they are among `shown`. SentencePiece drops the leading
        space of the token that starts a text.
        """
        token = self._backend.id_to_token(token_id) if 0 <= token_id < 2**32 else None
        if token is None:
            return None
        if token in self._special:
            return token.encode() if token in shown else None
        if self._byte_level:
            try:
                return bytes([BYTE_OF_LETTER[letter] for letter in token])
            except KeyError:  # Added tokens are stored as plain text.
                return token.encode()
        if self._byte_fallback and (match := _HIGH_BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        if starts_text:
            return self._join([token]).encode()
        return self._join(["a", token]).removeprefix("a").encode()

    def _join(self, tokens: list[str]) -> str:
        decoder = self._backend.decoder
        return " ".join(tokens) if decoder is None else decoder.decode(tokens)


def _as_spelt(token: tokenizers.AddedToken) -> tokenizers.AddedToken:
    kept = {key: getattr(token, key) for key in ("single_word", "lstrip", "rstrip", "special")}
    return tokenizers.AddedToken(token.content, normalized=False, **kept)
