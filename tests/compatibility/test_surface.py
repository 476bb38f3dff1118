"""A program that follows a release's manual keeps working, or the changelog says how to upgrade.

surface.txt lists what those manuals show. Add a name to it when the manual first shows it.
"""

import inspect
import re
from pathlib import Path

import click
import pytest

import ktconvert
import ktconvert.cli
import ktrt
import ktrt.cli
from ktconvert.targets import AUTO, TARGETS
from ktformats import marlin
from ktformats.codecs import settable
from ktrt.inference import Model
from ktrt.server.app import create_app

HERE = Path(__file__).parent
MANUAL = "".join(page.read_text() for page in (HERE.parents[1] / "docs").glob("*.md"))
COMMANDS = {f"ktrt {name}": command for name, command in ktrt.cli.ktrt.commands.items()}
COMMANDS["ktconvert"] = ktconvert.cli.convert
COMMANDS |= {f"ktconvert {name}": command for name, command in ktconvert.cli.SUBCOMMANDS.items()}


def flags_of(command):
    for parameter in command.params:
        if isinstance(parameter, click.Argument):
            yield "ARGUMENT"
            continue
        choices = getattr(parameter.type, "choices", ())
        for flag in parameter.opts:
            yield from [f"{flag}={choice}" for choice in choices] or [flag]
        yield from [f"${parameter.envvar}"] if parameter.envvar else []


def parameters_of(function):
    """Each with its place, if it has one, and its default."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        default = "" if each.default is each.empty else f"={each.default!r}"
        yield f"{'' if each.kind == each.KEYWORD_ONLY else f'{place}:'}{each.name}{default}"


@pytest.fixture(scope="module")
def surface(tiny_pack):
    found = {name: list(flags_of(command)) for name, command in COMMANDS.items()}
    found |= {"--to": [*TARGETS, AUTO], "--set": list(settable())}
    with ktrt.load(tiny_pack()) as model:
        found["Model"] = [name for name in dir(model) if not name.startswith("_")]
        for route in create_app(model).routes:
            for method in sorted(route.methods):
                found.setdefault(method, []).append(route.path)
    found |= {package.__name__ + ".*": package.__all__ for package in (ktrt, ktconvert)}
    functions = ktrt.load, ktconvert.convert, marlin.pack, marlin.unpack, marlin.stack_experts
    found |= {f"{f.__module__}.{f.__name__}()": list(parameters_of(f)) for f in functions}
    methods = Model.generate, Model.logits, Model.close
    return found | {f"{f.__qualname__}()": list(parameters_of(f)) for f in methods}


def pairs(table):
    return {(owner, item) for owner, items in table.items() for item in items}


def released():
    entries = re.findall(r"^(\S.*):\n((?: .*\n)+)", (HERE / "surface.txt").read_text(), re.M)
    return pairs({owner: items.split() for owner, items in entries})


def unexplained(gone, changelog):
    """Those whose name no upgrade step has in backquotes."""
    steps = "".join(re.findall(r"^### Upgrading\n(.*?)(?=^#|\Z)", changelog, re.M | re.S))
    named = {word for code in re.findall("`(.+?)`", steps) for word in re.split("[ =(),]", code)}
    return {(owner, item) for owner, item in gone if _name(item) not in named}


def _name(item):
    return re.sub(r"^(\d+:|\$)|=.*", "", item)


def test_what_a_release_showed_still_works_or_has_an_upgrade_step(surface):
    changelog = (HERE.parents[1] / "CHANGELOG.md").read_text()
    assert unexplained(released() - pairs(surface), changelog) == set()


def test_only_an_upgrade_step_excuses_a_removal():
    gone = {("ktrt serve", "--mlock"), ("ktrt.load()", "2:threads=None"), ("ktrt run", "--raw")}
    changelog = (
        "### What you gain\n`--raw`\n### Upgrading\nFor `--mlock` and `threads=2`.\n## 0.1\n`--raw`"
    )
    assert unexplained(gone, changelog) == {("ktrt run", "--raw")}


def test_the_manual_names_each_flag_that_help_shows():
    options = (option for command in COMMANDS.values() for option in command.params)
    shown = [each.opts for each in options if isinstance(each, click.Option) and not each.hidden]
    named = set(re.findall(r"(?<!\w)-[-\w]+", MANUAL))
    assert [flags for flags in shown if named.isdisjoint(flags)] == []
