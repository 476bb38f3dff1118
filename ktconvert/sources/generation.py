"""A model's own generation settings: each is kept as a default, or refused by name."""

from pathlib import Path
from typing import Any

from ktformats.errors import InputError
from ktrt.chat.stops import StopStrings
from ktrt.engine.logits import FORBIDDEN
from ktrt.engine.request import GENERATION_KEYS, generation_defaults

GENERATION_FILE = "generation_config.json"

_LLAMA_CPP_ORDER = "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"
# What transformers, vLLM or llama.cpp would act on, with the values that ask for nothing. Keys that
# only tune one of these, such as length_penalty, need no row.
_NOT_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "constraints": (),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "guidance_scale": (1,),
    "max_time": (),
    "min_length": (0, 1),
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "penalty_alpha": (0,),
    "sequence": (_LLAMA_CPP_ORDER,),
    "skip_special_tokens": (True,),
    "token_healing": (False,),
    "top_h": (1,),
    "watermarking_config": (),
}
# Many files spell out that these are off, which is not worth keeping.
_OFF = {"mirostat": 0, "no_repeat_ngram_size": 0, "typical_p": 1, "xtc_probability": 0}
# transformers 4 wrote its own defaults into many a config.json.
_FILLERS = {"do_sample": False, "top_k": 50}


def in_config(config: dict[str, Any]) -> dict[str, Any]:
    """The settings in config.json, which transformers uses if it has no generation_config.json."""
    known = ("do_sample", *GENERATION_KEYS, *_NOT_IMPLEMENTED)
    return {k: config[k] for k in known if k in config and config[k] != _FILLERS.get(k)}


def end_tokens(settings: dict[str, Any]) -> list[Any]:
    named = _whole(settings.get("eos_token_id"))
    return [each for each in (named if isinstance(named, list) else [named]) if each is not None]


def kept_generation(
    saved: dict[str, Any], ends: list[Any], path: Path, place: str = "there"
) -> dict[str, Any]:
    """`saved` is spelt as generation_config.json. `place` is where the user can change it."""
    for key, neutral in _NOT_IMPLEMENTED.items():
        if saved.get(key) not in (None, [], *neutral):
            raise InputError(
                f"{path}: {key} = {saved[key]!r:.80} is not implemented. "
                f"To run the model without it, set it to null {place}."
            )
    kept = {key: saved[key] for key in GENERATION_KEYS if saved.get(key) not in (None, [])}
    kept = {key: _respelt(key, value) for key, value in kept.items() if value != _OFF.get(key)}
    if saved.get("do_sample") is False:
        kept["temperature"] = 0.0
    sampling, stop_tokens = generation_defaults(
        kept | {"eos_token_id": ends + end_tokens(saved)}, path
    )
    try:
        StopStrings(sampling.stop)
    except InputError as error:
        raise InputError(f"{path} has unusable stop_strings: {error}") from None
    return kept | {"eos_token_id": sorted(stop_tokens)}


def _respelt(key: str, value: Any) -> Any:
    if key == "stop_strings" and isinstance(value, str):
        return [value]
    if key == "sequence_bias" and isinstance(value, list):
        return list(map(_finite_bias, value))
    return value if key.endswith(("_p", "_penalty", "temperature")) else _whole(value)


def _finite_bias(pair: Any) -> Any:
    """JSON has no infinity, though Python writes one."""
    match pair:
        case [run, int(bias) | float(bias)]:
            return [_whole(run), float(min(max(bias, FORBIDDEN), -FORBIDDEN))]
    return pair


def _whole(value: Any) -> Any:
    """Some editors and exporters write 2 as 2.0."""
    if isinstance(value, list):
        return list(map(_whole, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
