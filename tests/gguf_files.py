"""Small GGUFs written by the gguf package, for tests to vary and damage."""

import gguf
import numpy as np
import pytest
import tokenizers

from ktconvert.sources import open_source
from ktformats.errors import InputError

Type = gguf.GGMLQuantizationType
LETTERS = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
TOKENS = [*LETTERS, "ab", "<end>"]
DOWN = "blk.0.ffn_down.weight"  # [16, 512]


def metadata():
    """Of a one-layer llama."""
    return {
        "llama.block_count": 1,
        "llama.context_length": 128,
        "llama.embedding_length": 16,
        "llama.feed_forward_length": 512,
        "llama.attention.head_count": 2,
        "llama.attention.head_count_kv": 1,
        "llama.attention.layer_norm_rms_epsilon": 1e-6,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.eos_token_id": 257,
        "tokenizer.chat_template": "{{ messages[0].content }}{{ eos_token }}",
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.token_type": [1] * 257 + [3],
        "tokenizer.ggml.tokens": TOKENS,
    }


def tensors(vocabulary=258):
    shapes = {
        "token_embd": (vocabulary, 16),
        "output_norm": (16,),
        "blk.0.attn_norm": (16,),
        "blk.0.attn_q": (16, 16),
        "blk.0.attn_k": (8, 16),
        "blk.0.attn_v": (8, 16),
        "blk.0.attn_output": (16, 16),
        "blk.0.ffn_norm": (16,),
        "blk.0.ffn_gate": (512, 16),
        "blk.0.ffn_up": (512, 16),
        "blk.0.ffn_down": (16, 512),
    }
    noise = np.random.default_rng(0)
    return {f"{n}.weight": noise.standard_normal(s, np.float32) for n, s in shapes.items()}


def write(path, keys=None, arrays=None, architecture="llama", **options):
    """`keys` and `arrays` change the model; None removes. An array may be (bytes, type, shape)."""
    keys = {k: v for k, v in (metadata() | (keys or {})).items() if v is not None}
    usual = tensors(len(keys.get("tokenizer.ggml.tokens", TOKENS)))
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in keys.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, array in (usual | (arrays or {})).items():
        if isinstance(array, tuple):
            data, kind, shape = array
            writer.add_tensor(name, data.view(np.int8), shape, kind)
        elif array is not None:
            writer.add_tensor(name, array)
    _save(writer)
    return path


def refusal(source, *words, config=None):
    """Asserts a one-line InputError that holds each of `words`, and returns it."""
    with pytest.raises(InputError) as caught:
        open_source(str(source), config)
    message = str(caught.value)
    assert "\n" not in message
    for word in words:
        assert str(word) in message
    return message


def all_weights(source):
    return {
        weight.name: np.stack([source.read(weight, e) for e in range(weight.experts)]).tobytes()
        for weight in source.model.weights
    }


def rounded_copy(path, output, kind_of=lambda _: None, edit=lambda keys, arrays: None):
    """Gives each matrix the type `kind_of(name)`, if that is not None and its blocks fit."""
    reader = gguf.GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items() if "GGUF." not in key}
    arrays = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    edit(keys, arrays)
    writer = gguf.GGUFWriter(output, keys.pop("general.architecture"))
    for key, value in keys.items():
        field = reader.fields.get(key)
        same = field and type(field.contents()) is type(value)
        writer.add_key_value(
            key, value, *field.types if same else [gguf.GGUFValueType.get_type(value)]
        )
    for name, values in arrays.items():
        kind = kind_of(name)
        if kind is None or values.ndim == 1 or values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            writer.add_tensor(name, values)
        else:
            writer.add_tensor(name, _rounded(values, kind), raw_dtype=kind)
    _save(writer)
    return output


def random_blocks(kind, shape, noise):
    """Any codes of MXFP4, NVFP4, IQ4_NL or IQ4_XS, with sound scales."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = noise.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)
    if kind.name == "MXFP4":
        blocks[:, 0] = noise.integers(118, 123, len(blocks))
    elif kind.name == "NVFP4":
        blocks[:, :4] = noise.integers(0, 20, (len(blocks), 4))
    else:
        scales = noise.normal(0, 5e-4 if kind.name == "IQ4_NL" else 3e-5, (len(blocks), 1))
        blocks[:, :2] = scales.astype("<f2").view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def _rounded(values, kind):
    if kind.name in ("NVFP4", "IQ4_NL", "IQ4_XS"):
        return _nearest_levels(values, kind)
    return _q4_k(values) if kind.name == "Q4_K" else gguf.quantize(values, kind)


def _nearest_levels(values, kind):
    """The package cannot write these. Here each sub-scale of IQ4_XS is 31."""
    weights, run = gguf.GGML_QUANT_SIZES[kind][0], 16 if kind.name == "NVFP4" else 32
    runs = values.reshape(-1, weights // run, run)
    if kind.name == "NVFP4":
        levels, steps = gguf.quants.NVFP4.kvalues, np.abs(runs).max(2) / 12
        heads = gguf.quants.NVFP4.fp32_to_ue4m3(2 * steps)
    else:
        levels, steps = gguf.quants.IQ4_NL.kvalues, np.abs(runs).max((1, 2))[:, None] / 113
        subscales = np.full((len(runs), 6 * (weights > run)), 0xFF, np.uint8)
        scales = (steps / (31 if weights > run else 1)).astype("<f2")
        heads = np.hstack([scales.view(np.uint8), subscales])
    codes = np.abs((runs / steps[..., None])[..., None] - levels).argmin(-1).astype(np.uint8)
    pairs = codes[..., : run // 2] | codes[..., run // 2 :] << 4
    return np.hstack([heads, pairs.reshape(len(runs), -1)]).reshape(*values.shape[:-1], -1)


def _q4_k(values):
    """The package cannot write it. Here each sub-scale and each sub-minimum is 63."""
    blocks = values.reshape(-1, 256)
    low, step = blocks.min(1, keepdims=True), np.ptp(blocks, axis=1, keepdims=True) / 15
    codes = np.rint((blocks - low) / step).astype(np.uint8).reshape(-1, 4, 2, 32)
    factors = (np.hstack([step, -low]) / 63).astype(np.float16).view(np.uint8)
    pairs = (codes[:, :, 0] | codes[:, :, 1] << 4).reshape(-1, 128)
    levels = np.full((len(blocks), 12), 0xFF, np.uint8)
    return np.hstack([factors, levels, pairs]).reshape(*values.shape[:-1], -1)


def _save(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
