"""The flags of `ktrt serve` that stand in for what a request leaves out."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from ktformats.errors import InputError

if TYPE_CHECKING:
    from ktrt.inference import Model

# By the field of `Sampling`. Later flags are llama.cpp's aliases.
_SAMPLING: dict[str, tuple[Any, str]] = {
    "max_new_tokens": (click.IntRange(1), "--max-tokens --n-predict"),
    "temperature": (float, "--temperature --temp"),
    "top_k": (int, "--top-k"),
    "top_p": (float, "--top-p"),
    "min_p": (float, "--min-p"),
    "typical_p": (float, "--typical-p --typical"),
    "top_n_sigma": (float, "--top-n-sigma --top-nsigma"),
    "presence_penalty": (float, "--presence-penalty"),
    "frequency_penalty": (float, "--frequency-penalty"),
    "repetition_penalty": (float, "--repetition-penalty"),
    "repeat_penalty": (float, "--repeat-penalty"),
    "penalty_last_n": (int, "--repeat-last-n"),
    "dry_multiplier": (float, "--dry-multiplier"),
    "dry_base": (float, "--dry-base"),
    "dry_allowed_length": (int, "--dry-allowed-length"),
    "dry_penalty_last_n": (int, "--dry-penalty-last-n"),
    "xtc_probability": (float, "--xtc-probability"),
    "xtc_threshold": (float, "--xtc-threshold"),
}
_VARIABLES = "--chat-template-kwargs"


def options() -> list[Callable[[Any], Any]]:
    """`take` takes their values out again."""
    return [
        *(
            click.option(
                *flags.split(),
                name,
                type=kind,
                metavar="X" if kind is float else "N",
                help="If a request has none.  [default: the model's]",
            )
            for name, (kind, flags) in _SAMPLING.items()
        ),
        click.option(
            _VARIABLES,
            "--default-chat-template-kwargs",
            "variables",
            metavar="JSON",
            type=_json_object,
            help='Variables for the template, such as {"enable_thinking": false}.',
        ),
        click.option(
            "--reasoning-budget",
            metavar="N",
            type=click.IntRange(-1),
            default=-1,
            help="Close the reasoning after N tokens; 0 turns it off.  [default: no limit]",
        ),
    ]


def take(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], int]:
    """The sampling, the template's variables and the reasoning budget, checked before any load."""
    from ktrt.engine.request import Sampling
    from ktrt.inference.options import LLAMA_CPP_LAST_N

    sampling = {name: value for name in _SAMPLING if (value := given.pop(name)) is not None}
    flags = {name: spellings.split()[0] for name, (_, spellings) in _SAMPLING.items()}
    if (penalty := sampling.pop("repeat_penalty", None)) is not None:
        if "repetition_penalty" in sampling:
            raise click.UsageError("Give --repetition-penalty or --repeat-penalty, not both.")
        sampling = {"repetition_penalty": penalty, "penalty_last_n": LLAMA_CPP_LAST_N} | sampling
        flags["repetition_penalty"] = flags["repeat_penalty"]
    try:
        Sampling(**sampling)
    except InputError as error:
        field = error.field or ""
        raise InputError(str(error).replace(field, flags[field], 1)) from None
    return sampling, given.pop("variables") or {}, given.pop("reasoning_budget")


def apply(model: Model, sampling: dict[str, Any], variables: dict[str, Any], budget: int) -> None:
    from ktrt.inference.options import ChatDefaults

    pipeline = model._pipeline
    pipeline.sampling = replace(pipeline.sampling, **sampling)
    pipeline.chat_defaults = ChatDefaults(variables, budget)
    if pipeline.template:
        try:
            pipeline.template.checked(variables)
        except InputError as error:
            raise InputError(str(error).replace("chat_template_kwargs", _VARIABLES)) from None


def _json_object(given: str | dict[str, Any]) -> dict[str, Any]:
    try:
        value = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError('It must be a JSON object, such as {"enable_thinking": false}.')
    return value
