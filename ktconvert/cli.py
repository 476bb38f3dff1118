"""The `ktconvert` command. Each subcommand imports what it needs, so that `--help` is quick."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from ktconvert.targets import AUTO, CALIBRATION_TOKENS, KT_NUMA_NODES, TARGETS
from ktrt.console import parse_size, run_command

_PATH = click.Path(path_type=Path)
_TARGETS = (
    f"{', '.join(TARGETS)} or {AUTO}, which suits this machine. `ktconvert plan SOURCE` shows "
    "what fits."
)
_HINTS = {  # The flags are those of KTransformers' convert_cpu_weights.py.
    "serve": "the command ktrt serve",
    "--input-path": "SOURCE, with no flag",
    "--input-type": "nothing: the type is detected",
    "--quant-method": "--to amxint4 or amxint8; or kt-int4 or kt-int8 for KTransformers itself",
    "--cpuinfer-threads": "--threads",
    "--threadpool-count": "--numa-nodes, which only the kt targets need",
}
_threads = click.option("--threads", type=click.IntRange(1), help="[default: one for each core]")
_config = click.option(
    "--config", type=_PATH, help="For a GGUF: the original config and tokenizer."
)
_mmproj = click.option("--mmproj", type=_PATH, help="For GLM-OCR's GGUF: its vision tower.")
_revision = click.option(
    "--revision", help="For a Hugging Face id: a branch, tag or commit.  [default: main]"
)
_size = click.option(
    "--size",
    type=parse_size,
    metavar="SIZE",
    help="In place of --to: the most accurate pack of at most SIZE, such as 545MB or 170GiB.",
)
_as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_allow_high_perplexity = click.option(
    "--allow-high-perplexity",
    is_flag=True,
    help="Do not fail a source that predicts text absurdly badly, such as a random test model.",
)


@click.command(
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    epilog="Also: ktconvert plan or inspect SOURCE|PACK; ktconvert verify, export or archive PACK; "
    "and ktconvert compare PACK|GGUF... --source SOURCE.",
)
@click.argument("source")
@click.option("--to", "target", metavar="TARGET", help=_TARGETS)
@_size
@click.option("-o", "--output", type=_PATH, help="The pack's folder.  [default: ./NAME-TARGET]")
@click.option(
    "--calibration",
    metavar="FILE|none",
    help="Text or JSONL chats to round tensors by.  [default: built-in text]",
)
@click.option(
    "--calibration-tokens",
    type=click.IntRange(2, 1 << 20),
    default=CALIBRATION_TOKENS,
    show_default=True,
    help="How much of that text is used.",
)
@click.option(
    "--parity",
    type=click.Choice(["full", "off"]),
    default="full",
    show_default=True,
    help="Compare each layer of the pack with the source.",
)
@click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="PATTERN=ENCODING",
    help="Store matching tensors as trellis2 to trellis6, int4, int8 or bf16, "
    "e.g. 'layers.0.experts.*=int8'.",
)
@click.option("--requantize", is_flag=True, help="Round a 4-bit source's codes again.")
@click.option(
    "--numa-nodes",
    type=click.IntRange(1, 64),
    help=f"For kt-int8 and kt-int4: your --kt-threadpool-count.  [default: {KT_NUMA_NODES}]",
)
@_revision
@_config
@_mmproj
@click.option("--no-mtp", is_flag=True, help="Leave out the multi-token-prediction layer.")
@click.option("--experts-from", metavar="SOURCE", help="Another form of it, for the experts.")
@_allow_high_perplexity
@click.option("--allow-zeros", is_flag=True, help="Accept zeros that look like a broken download.")
@_threads
@click.option(
    "--max-memory", type=parse_size, metavar="SIZE", help="Such as 16G.  [default: all there is]"
)
@click.option("--cluster", metavar="ADDRESS", help="Spread the work over this dask cluster.")
@click.option("--dry-run", is_flag=True, help="Print the plan, and write nothing.")
@click.option("--force", is_flag=True, help="Replace an existing pack.")
@click.version_option(package_name="ktrt")
def convert(
    source: str, target: str | None, parity: str, no_mtp: bool, dry_run: bool, **given: Any
) -> None:
    """Convert SOURCE into a pack for `ktrt serve`.

    SOURCE is a model folder, a GGUF, or a Hugging Face id (owner/name, or owner/name:Q4_K_M).
    An archive of a pack is unpacked.
    """
    from ktconvert import archives, conversion
    from ktconvert.sources.locate import with_revision

    source = with_revision(source, given.pop("revision"))
    if archives.is_archive(Path(source)):
        rest = given["output"], target, given["force"], dry_run, given["size"]
        click.echo(archives.unpack(Path(source), *rest))
        return
    if target is None and given["size"] is None:
        raise click.UsageError(f"Missing option '--to' or '--size'. Targets: {_TARGETS}")
    options = conversion.Options(target, parity=parity == "full", mtp=not no_mtp, **given)
    click.echo((conversion.dry_run if dry_run else conversion.run_conversion)(source, options))


@click.command()
@click.argument("pack", type=_PATH)
@click.option("-o", "--output", type=_PATH, help="[default: ./PACK.tar.zst]")
@_threads
@click.option("--force", is_flag=True, help="Replace an existing archive.")
def archive(pack: Path, output: Path | None, threads: int | None, force: bool) -> None:
    """Write PACK as one compressed file. `ktconvert FILE` unpacks and checks it."""
    from ktconvert import archives

    click.echo(archives.write(pack, output, threads, force))


@click.command()
@click.argument("pack", type=_PATH)
@click.option(
    "--format",
    type=click.Choice(["compressed-tensors"], case_sensitive=False),
    default="compressed-tensors",
    show_default=True,
    expose_value=False,
)
@click.option("-o", "--output", type=_PATH, help="[default: ./PACK-compressed-tensors]")
@_threads
@click.option("--force", is_flag=True, help="Replace an existing export.")
def export(pack: Path, output: Path | None, threads: int | None, force: bool) -> None:
    """Write a marlin or marlin8 PACK as a Hugging Face folder, for vLLM and SGLang."""
    from ktconvert.export import export

    click.echo(export(pack, output, threads, force))


@click.command()
@click.argument("source", metavar="SOURCE|PACK")
@_revision
@_as_json
def inspect(source: str, revision: str | None, as_json: bool) -> None:
    """Say what a model or a pack holds."""
    from ktconvert import inspection
    from ktconvert.sources.locate import with_revision

    facts = inspection.inspect(with_revision(source, revision))
    click.echo(json.dumps(facts, indent=1) if as_json else inspection.describe(facts))


@click.command()
@click.argument("pack", type=_PATH)
@click.option("--source", "given_source", help="Measure parity with this model again.")
@_config
@_mmproj
@click.option("--text", type=_PATH, help="Measure it on this text, or these JSONL chats.")
@click.option("--report", "folder", type=_PATH, help="Save parity.json and parity.html here.")
@_allow_high_perplexity
@_threads
@_as_json
def verify(pack: Path, as_json: bool, **options: Any) -> None:
    """Check PACK's checksums, and replay its probe on this machine."""
    from ktconvert import verification
    from ktconvert.parity.summary import summary
    from ktformats.reader import refuse_if_failed

    result = verification.verify(pack, **options)
    if as_json:
        click.echo(json.dumps(result, indent=1))
    else:
        checks = result["verified"]
        click.echo(f"{checks['checksums']} checksums match.")
        click.echo(f"The probe passes on the {checks['kernels']} kernels.")
        if options["given_source"]:
            click.echo(summary(result))
    refuse_if_failed(result, pack)


@click.command()
@click.argument("model")
@click.option(
    "--to", "target", metavar="TARGET", help="Plan this pack.  [default: each that suits]"
)
@_size
@click.option("--ram", type=parse_size, metavar="SIZE", help="[default: this machine's]")
@click.option("--vram", metavar="SIZE", help="The GPU's memory, or 0.  [default: this machine's]")
@click.option("--cores", type=click.IntRange(1, 4096), help="[default: this machine's]")
@click.option(
    "--bandwidth", metavar="SIZE", help="The memory read in a second.  [default: measured here]"
)
@_revision
@_as_json
def plan(model: str, revision: str | None, as_json: bool, **options: Any) -> None:
    """Say which packs of MODEL fit a machine, and estimate their speed. It downloads no weights.

    MODEL is a Hugging Face id, a source, a pack, or a folder with only config.json.
    """
    from ktconvert import forecast
    from ktconvert.sources.locate import with_revision

    facts = forecast.forecast(with_revision(model, revision), **options)
    click.echo(json.dumps(facts, indent=1) if as_json else forecast.describe(facts))


@click.command()
@click.argument("candidates", metavar="PACK|GGUF...", nargs=-1, required=True)
@click.option("--source", required=True, help="The model that they were made from.")
@_revision
@click.option("--text", type=_PATH, help="Score on this text, or these JSONL chats.")
@click.option("--plot", type=_PATH, help="Save the plot as this SVG.  [default: ./compare.svg]")
@_threads
@click.option("--force", is_flag=True, help="Replace a file that is not an earlier plot.")
@_as_json
def compare(source: str, revision: str | None, as_json: bool, **options: Any) -> None:
    """Score packs and GGUFs against one source: size, KL divergence and bytes read a token."""
    from ktconvert import comparison
    from ktconvert.sources.locate import with_revision

    options["plot"] = options["plot"] or (None if as_json else Path("compare.svg"))
    facts = comparison.compare(with_revision(source, revision), **options)
    click.echo(json.dumps(facts, indent=1) if as_json else comparison.describe(facts))


SUBCOMMANDS = {str(each.name): each for each in (plan, inspect, verify, compare, export, archive)}


def main() -> None:
    first, *rest = sys.argv[1:] or [""]
    if first in SUBCOMMANDS:
        run_command(SUBCOMMANDS[first], f"ktconvert {first}", rest)
    run_command(convert, "ktconvert", sys.argv[1:], _HINTS)
