"""Fill-in-the-middle: a prompt for the text between a prefix and a suffix."""

from collections.abc import Sequence
from dataclasses import dataclass

from ktformats.errors import InputError
from ktrt.chat.escaping import Escaper
from ktrt.chat.tokenizer import Tokenizer

# The tokens before the prefix, the suffix and the middle.
_FAMILIES = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # Granite, StarCoder, MiniMax
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
)
_REPOSITORY, _FILE = "<|repo_name|>", "<|file_sep|>"
# A model may end the middle with any of these, though its chat ends with another.
_ENDS = (_REPOSITORY, _FILE, "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|endoftext|>", "▁<EOT>")
INFILL_TOKENS = (*(token for family in _FAMILIES for token in family), *_ENDS)


@dataclass(frozen=True)
class Infill:
    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()  # The names and texts of other files, oldest first.


@dataclass(frozen=True)
class InfillFormat:
    markers: tuple[str, str, str]
    separates_files: bool
    stop_tokens: frozenset[int]

    def render(self, infill: Infill, escaper: Escaper) -> str:
        """The other files come first, so that typing keeps them in the prefix cache."""
        prefix, suffix, files = escaper.value([infill.prefix, infill.suffix, infill.files])
        if files and self.separates_files:
            listed = "".join(f"{_FILE}{name}\n{text}" for name, text in files)
            others = f"{_REPOSITORY}project\n{listed}{_FILE}file\n"
        else:
            others = "".join(f"{name}\n{text}\n\n" for name, text in files)
        before, between, after = self.markers
        return f"{others}{before}{prefix}{between}{suffix}{after}"


def infill_format(tokenizer: Tokenizer, field: str) -> InfillFormat:
    added = {token: number for number, token in tokenizer.added_tokens.items()}
    for family in _FAMILIES:
        if added.keys() >= set(family):
            ends = frozenset(added[token] for token in (*_ENDS, *family) if token in added)
            return InfillFormat(family, added.keys() >= {_REPOSITORY, _FILE}, ends)
    raise InputError(
        f"This model has no tokens for fill-in-the-middle, which {field} needs. "
        "Serve one that has, such as Qwen3-Coder.",
        field,
    )
