"""Tokenizers for tests: two real ones, and small ones of each decoding style."""

import json
from functools import cache
from pathlib import Path

import tokenizers
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from real_models import name_and_revision

BYTE_EOS = 256


def hub_file(model: str, name: str) -> Path:
    repository, revision = name_and_revision(model)
    cached = try_to_load_from_cache(repository, name, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    return Path(hf_hub_download(repository, name, revision=revision))


@cache
def hub_config(repository: str) -> dict:
    return json.loads(hub_file(repository, "tokenizer_config.json").read_text("utf-8"))


def hub_special_tokens(repository: str) -> dict[str, str]:
    config = hub_config(repository)
    return {k: v for k, v in config.items() if k.endswith("_token") and isinstance(v, str)}


def byte_tokenizer() -> tokenizers.Tokenizer:
    """Byte-level BPE with no merges: one token for each byte, then "<eos>"."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    return tokenizer


def _sentencepiece() -> tokenizers.Tokenizer:
    pieces = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "a", "b", "é", "▁a", "▁b", "ab", "▁▁"]
    merges = [("▁", "a"), ("▁", "b"), ("a", "b"), ("▁", "▁")]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.add_special_tokens(["<unk>", "<s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def llama2_tokenizer() -> tokenizers.Tokenizer:
    """SentencePiece with byte fallback, laid out as Llama 2's file is."""
    tokenizer = _sentencepiece()
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return tokenizer


def metaspace_tokenizer() -> tokenizers.Tokenizer:
    tokenizer = _sentencepiece()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    return tokenizer
