"""`--config FILE`: a command's flags in YAML, under their long names."""

import difflib
import os
from pathlib import Path
from typing import Any

import click

from ktformats.errors import InputError
from ktformats.files import read_text


def _load(context: click.Context, option: click.Parameter, path: Path | None) -> None:
    """The file's values become defaults, so the command line and the environment win."""
    if path is None:
        return
    flags = {
        flag.removeprefix("--"): parameter
        # The argument comes last, so it takes the key `model` from the flag of that name.
        for parameter in sorted(context.command.params, key=lambda p: isinstance(p, click.Argument))
        for flag in parameter.opts
        if parameter is not option
    }
    context.default_map = {}
    for key, value in _read(path).items():
        if not (parameter := flags.get(key.replace("_", "-"))):
            close = difflib.get_close_matches(key, flags, 1)
            advice = f"Did you mean {close[0]}?" if close else "The keys are the flags of --help."
            raise InputError(f"{path} has the unknown key {key!r}. {advice}")
        if parameter.multiple and isinstance(value, str):
            value = [value]
        try:
            _require_shape(parameter, value)
            parameter.type_cast_value(context, value)
        except click.BadParameter as error:
            raise InputError(f"{path} has a bad {key}: {error.message}") from None
        context.default_map[parameter.name or key] = value


def _read(path: Path) -> dict[str, Any]:
    import yaml

    text = read_text(path)
    try:
        # A flag's value stays as it is spelt: to YAML, `off` is false and `0123` is 83.
        spelt, typed = yaml.load(text, yaml.BaseLoader), yaml.safe_load(text) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)  # The message could quote the API key.
        place = f", at line {mark.line + 1}" if mark else ""
        raise InputError(f"{path} is not valid YAML{place}.") from None
    if not isinstance(typed, dict) or not isinstance(spelt or {}, dict):
        raise InputError(f"{path} must be YAML, with a line such as `port: 8080` for each flag.")
    values = {}
    for key, value in (spelt or {}).items():
        if isinstance(value, dict):
            values[key] = typed.get(key)
        elif typed.get(key, value) is not None:
            is_in_home = isinstance(value, str) and value.startswith("~/")
            values[key] = os.path.expanduser(value) if is_in_home else value
        elif key.replace("_", "-") == "api-key":  # An unfilled template must not open the server.
            values[key] = ""
    return values


def _require_shape(parameter: click.Parameter, value: Any) -> None:
    if isinstance(value, dict) and parameter.metavar == "JSON":
        return
    items = value if parameter.multiple and isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise click.BadParameter("It must be a single value.")


option = click.option(
    "--config",
    metavar="FILE",
    type=click.Path(path_type=Path),
    is_eager=True,
    expose_value=False,
    callback=_load,
    help="A YAML file of these flags, such as `port: 8080`. The command line wins.",
)
