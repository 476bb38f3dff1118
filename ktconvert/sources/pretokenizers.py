"""The parts of a tokenizer.json that GGUF and tiktoken files lack, by `tokenizer.ggml.pre`."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Pretokenizer:
    """Each pattern cuts the pieces that those before it have left."""

    patterns: tuple[str, ...]
    nfc: bool = False
    ignore_merges: bool = False  # A piece that is a token is taken whole.
    add_bos: bool = False  # Where the file does not say.

    def byte_level_bpe(self, vocab: dict[str, int], merges: list[list[str]]) -> dict[str, Any]:
        """Gives the pre-tokenizer, decoder and model of a tokenizer.json."""
        off = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
        byte_level = {"type": "ByteLevel", **off}
        splits = [
            {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
            for each in self.patterns
        ]
        model = {"type": "BPE", "ignore_merges": self.ignore_merges}
        return {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
            "decoder": byte_level,
            "model": model | {"vocab": vocab, "merges": merges},
        }


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _one_of(*alternatives: str) -> tuple[str]:
    return ("|".join([*alternatives, _SPACES]),)


def _words_by_case(ending: str = "", only: str = "") -> str:
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


_GPT2 = (r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",)
_LLAMA3 = _one_of(_CONTRACTION, _LEAD + r"\p{L}+", _THREE_DIGITS, _SYMBOLS)
_QWEN2 = _one_of(_CONTRACTION, _LEAD + r"\p{L}+", _DIGIT, _SYMBOLS)
_QWEN35 = _one_of(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_TEKKEN = _one_of(_words_by_case(), _DIGIT, _SYMBOLS_AND_SLASHES)
_GPT4O = _one_of(_words_by_case(f"{_CONTRACTION}?"), _THREE_DIGITS, _SYMBOLS_AND_SLASHES)
_KIMI = _one_of(
    r"[\p{Han}]+", _words_by_case(f"{_CONTRACTION}?", r"&&[^\p{Han}]"), _THREE_DIGITS, _SYMBOLS
)
_DEEPSEEK3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    *_one_of(
        r"[!-/:-@\[-`{-~][A-Za-z]+",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
    ),
)
_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u0800-\u9fa5\uac00-\ud7ff]+",
    _DIGIT,
)

_NAMES = {
    Pretokenizer(_GPT2): "gpt-2 phi-2 granite-docling",
    Pretokenizer(_GPT2, nfc=True): "mpt olmo",
    Pretokenizer((_DIGIT, *_GPT2)): "smollm starcoder refact",
    Pretokenizer((_DIGIT, *_GPT2), nfc=True): "command-r",
    Pretokenizer(_LLAMA3): "dbrx smaug-bpe chatglm-bpe",
    Pretokenizer(_LLAMA3, ignore_merges=True): "glm4 glm5",
    Pretokenizer(_LLAMA3, ignore_merges=True, add_bos=True): "llama-bpe llama3 llama-v3",
    Pretokenizer(_QWEN2): "stablelm2",
    Pretokenizer(_QWEN2, nfc=True): "qwen2 deepseek-r1-qwen",
    Pretokenizer(_QWEN35, nfc=True): "qwen35",
    Pretokenizer(_TEKKEN, ignore_merges=True, add_bos=True): "tekken pixtral",
    Pretokenizer(_GPT4O, ignore_merges=True): "gpt-4o llama4",
    Pretokenizer(_GPT4O, nfc=True): "minimax-m2",
    Pretokenizer(_KIMI, ignore_merges=True): "kimi-k2",
    Pretokenizer(_DEEPSEEK3): "deepseek-v3 joyai-llm",
    Pretokenizer(_DEEPSEEK_CODER): "deepseek-coder",
}
PRETOKENIZERS = {name: each for each, names in _NAMES.items() for name in names.split()}


def added_token(index: int, content: str, special: bool) -> dict[str, Any]:
    exact = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": index, "content": content, "special": special, **exact}


def find_pretokenizer(name: str, tokens: list[str]) -> Pretokenizer | None:
    # llama.cpp's converter takes Granite 3 for Refact, whose vocabulary it extends. Granite does
    # not cut before digits, which shows where one follows several spaces.
    if name == "refact" and "<|start_of_role|>" in tokens:
        return PRETOKENIZERS["gpt-2"]
    return PRETOKENIZERS.get(name)
