"""Checkpoints with a released model's settings and tensors, and made-up values.

python scripts/synthetic.py DeepSeek-V3 FOLDER --layers 0,3 --experts 32
"""

import functools
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import tokenizers

from ktconvert.texts import CALIBRATION
from ktformats.container import Array, plan_header

MODELS = {path.stem: path for path in sorted(Path(__file__).with_name("data").glob("models/*"))}

_SHARD_BYTES = 5 << 30
_POOL = 1 << 23
_FP8_SPREAD, _INT4_SPREAD = 64, 4.6  # The RMS of the codes.
_PER_LAYER = ("layer_types", "mlp_layer_types", "indexer_types", "attn_type_list")
_EXPERT_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts")
_ONE_FOR_EACH_EXPERT = re.compile(r"\.gate\.weight$|correction_bias$|experts\.\w+_proj$")


def described(model: str) -> tuple[dict[str, Any], dict[str, Array]]:
    settings, *lines = MODELS[model].read_text().splitlines()
    arrays: dict[str, Array] = {}
    for pattern, dtype, shape in map(str.split, lines):
        array = Array(dtype, tuple(map(int, shape.split(","))))
        arrays |= dict.fromkeys(_expanded(pattern), array)
    return json.loads(settings), arrays


def write(
    model: str,
    folder: Path,
    layers: Sequence[int] | None = None,
    experts: int | None = None,
    filled: bool = True,
) -> Path:
    """A slice has only `layers`, in ascending order, and `experts` in each. If not `filled`, the
    files are sparse and read as zeros."""
    config, arrays = described(model)
    if layers is not None:
        arrays = _slice(config.get("text_config", config), arrays, layers, experts)
    folder.mkdir(parents=True)
    if processor := config.pop("image_processor", None):
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    (folder / "tokenizer.json").write_text(_tokenizer())
    shards: list[dict[str, Array]] = []
    room = 0
    for name in sorted(arrays):
        if room <= 0:
            shards.append({})
            room = _SHARD_BYTES
        shards[-1][name] = arrays[name]
        room -= arrays[name].nbytes
    noise, files = np.random.default_rng(0), dict[str, str]()
    for number, shard in enumerate(shards, 1):
        path = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
        files |= dict.fromkeys(shard, path.name)
        with path.open("wb") as file:
            file.write(plan_header({"": shard.items()}, alignment=1)[0])
            end = file.tell() + sum(array.nbytes for array in shard.values())
            for name, array in shard.items() if filled else ():
                file.writelines(_values(name, array, arrays, noise))
            file.truncate(end)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def _expanded(pattern: str) -> Iterator[str]:
    def options(text: str) -> list[str]:
        first, _, last = text.partition("..")
        return list(map(str, range(int(first), int(last) + 1))) if last else text.split(",")

    parts = re.split(r"[{}]", pattern)
    choices = [options(part) if at % 2 else [part] for at, part in enumerate(parts)]
    return map("".join, itertools.product(*choices))


def _slice(
    config: dict[str, Any], arrays: dict[str, Array], layers: Sequence[int], experts: int | None
) -> dict[str, Array]:
    """Returns the arrays that the slice keeps, and changes the config to match."""
    if "full_attention_interval" in config:
        every, kinds = config["full_attention_interval"], ("full_attention", "linear_attention")
        config["layer_types"] = [kinds[bool((i + 1) % every)] for i in range(max(layers) + 1)]
    config |= {key: [config[key][i] for i in layers] for key in _PER_LAYER if key in config}
    dense = sum(index < config.get("first_k_dense_replace", 0) for index in layers)
    config |= {"num_hidden_layers": len(layers), "first_k_dense_replace": dense}
    config |= {key: experts for key in _EXPERT_COUNTS if key in config and experts}
    kept = {}
    for name, array in arrays.items():
        layer, expert = (re.search(rf"(?<=\.{word}\.)\d+", name) for word in ("layers", "experts"))
        if re.search(r"^mtp|visual|vision|projector", name) or (
            layer and int(layer[0]) not in layers
        ):
            continue
        if experts and expert and int(expert[0]) >= experts:
            continue
        if experts and _ONE_FOR_EACH_EXPERT.search(name):
            array = Array(array.dtype, (experts, *array.shape[1:]))
        if layer:
            name = f"{name[: layer.start()]}{layers.index(int(layer[0]))}{name[layer.end() :]}"
        kept[name] = array
    return kept


def _values(
    name: str, array: Array, arrays: dict[str, Array], noise: np.random.Generator
) -> Iterator[bytes]:
    """Random values, scaled so that each matrix keeps the magnitude of its input."""
    stem, _, kind = name.rpartition(".")
    count, size, constant = math.prod(array.shape), array.shape[-1] ** -0.5, None
    if kind == "weight_shape":
        outputs, words = arrays[f"{stem}.weight_packed"].shape
        yield np.array([outputs, 8 * words], "<i4").tobytes()
        return
    if kind == "weight_scale_inv":
        constant = arrays[f"{stem}.weight"].shape[-1] ** -0.5 / _FP8_SPREAD
    elif kind == "weight_scale":
        constant = (8 * arrays[f"{stem}.weight_packed"].shape[-1]) ** -0.5 / _INT4_SPREAD
    elif len(array.shape) == 1:
        constant = float(kind == "weight")
    if constant is not None:
        yield _stored(np.full(count, constant, np.float32), array.dtype).tobytes()
        return
    pool = _pool(array.dtype, 1.0 if "embed" in name else size)
    for first in range(0, count, _POOL // 2):
        start = int(noise.integers(_POOL // 2))
        yield pool[start : start + min(_POOL // 2, count - first)].tobytes()


@functools.lru_cache(maxsize=16)
def _pool(dtype: str, size: float) -> np.ndarray:
    noise = np.random.default_rng(1)
    if dtype == "I32":
        return noise.integers(0, 1 << 32, _POOL, np.uint32)
    values = noise.standard_normal(_POOL, np.float32)
    return _stored(values * (_FP8_SPREAD if dtype == "F8_E4M3" else size), dtype)


def _stored(values: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "F8_E4M3":  # With this scale, the top bits of a half are an E4M3.
        bits = (values.clip(-400, 400) / 256).astype(np.float16).view(np.uint16)
        return (bits >> 8 & 0x80 | (bits + 0x40) >> 7 & 0x7F).astype(np.uint8)
    return (values.view(np.uint32) >> 16).astype(np.uint16) if dtype == "BF16" else values


@functools.cache
def _tokenizer() -> str:
    """A small BPE tokenizer, trained so that a text has about as many tokens as it really would."""
    level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=4000, initial_alphabet=level.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(CALIBRATION.read_text().splitlines(), trainer)
    return tokenizer.to_str()


@click.command(help=__doc__)
@click.argument("model", type=click.Choice(list(MODELS)))
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--layers", help="Such as 0,3.  [default: all, in sparse files]")
@click.option("--experts", type=int)
def main(model: str, folder: Path, layers: str | None, experts: int | None) -> None:
    chosen = sorted(map(int, layers.split(","))) if layers else None
    write(model, folder, chosen, experts, filled=bool(layers))


if __name__ == "__main__":
    main()
