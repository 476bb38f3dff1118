"""A conversion from start to end: plan, pack, probe, parity, seal."""

import contextlib
import importlib.metadata
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ktconvert import texts
from ktconvert.packing.cluster import Cluster, Site
from ktconvert.packing.journal import Journal
from ktconvert.packing.packer import Packer
from ktconvert.packing.schedule import pack_weights
from ktconvert.parity import picture
from ktconvert.parity.summary import summary
from ktconvert.planning import preview
from ktconvert.planning.choice import choose
from ktconvert.planning.costs import estimate
from ktconvert.planning.encodings import (
    Choices,
    calibrated_weights,
    plan_files,
    source_kinds,
    storages,
)
from ktconvert.sources import Source, open_headers, open_source
from ktconvert.sources.completeness import require_complete
from ktconvert.sources.locate import is_hub_id, source_name
from ktconvert.sources.source import DamagedTensorError
from ktconvert.targets import (
    AUTO,
    CALIBRATION_TOKENS,
    PARITY_TOKENS,
    SENSITIVITY_TOKENS,
    SIZED,
    parse_numa_nodes,
    parse_target,
)
from ktformats.destination import check_destination, publish_pack
from ktformats.errors import InputError
from ktformats.files import stamp
from ktformats.manifest import (
    MANIFEST_FILE,
    PROBE_FILE,
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    Description,
    digest,
)
from ktformats.reader import Pack, refuse_if_failed
from ktformats.staging import Staging, free_bytes, require_room
from ktformats.writer import PackWriter
from ktrt import probe
from ktrt.backends.native.device import Device, usable_threads
from ktrt.backends.native.topology import usable_memory
from ktrt.console import duration_text, notice, size_text

_GUESSED = "These widths are a first guess. Each tensor's effect on the output is measured first."


@dataclass(frozen=True)
class Options:
    target: str | None
    output: Path | None = None
    calibration: str | None = None  # A file, "none", or None for the built-in text.
    calibration_tokens: int = CALIBRATION_TOKENS
    parity: bool = True
    overrides: Sequence[str] = ()
    requantize: bool = False
    numa_nodes: int | None = None
    config: Path | None = None
    mmproj: Path | None = None
    mtp: bool = True
    experts_from: str | None = None
    allow_high_perplexity: bool = False
    allow_zeros: bool = False
    threads: int | None = None
    max_memory: int | None = None
    cluster: str | None = None
    force: bool = False
    size: int | None = None  # In place of a target.

    @property
    def reading(self) -> tuple[Path | None, Path | None, bool]:
        """What `open_source` takes after the source."""
        return self.config, self.mmproj, self.mtp

    @property
    def choices(self) -> Choices:
        """What was asked for, which `choose` may yet turn into something else."""
        if self.size and self.target:
            raise InputError("--to and --size each choose the encodings. Give only one of them.")
        target = SIZED if self.size else parse_target(self.target or "")
        nodes = parse_numa_nodes(self.numa_nodes, target)
        return Choices(target, tuple(self.overrides), self.requantize, nodes, self.size)


def run_conversion(given: str, options: Options) -> Path:
    """Raises CheckError if the parity verdict is "fail". That pack is kept, for its report."""
    started = time.monotonic()
    if (asked := options.choices).target != AUTO:
        check_destination(_output(given, options, asked), options.force)
    if is_hub_id(given):  # Whatever the plan rules out is not downloaded.
        with open_headers(given, *options.reading) as source:
            if source.location.download_bytes:
                Conversion(given, source, options).require_room()
    with Cluster(options.cluster) if options.cluster else contextlib.nullcontext() as cluster:
        conversion = Conversion(given, open_source(given, *options.reading), options)
        report = conversion.run(cluster)
    notice(f"Wrote {conversion.output} in {duration_text(time.monotonic() - started)}.")
    if report:
        refuse_if_failed(report, conversion.output)
    return conversion.output


def dry_run(given: str, options: Options) -> str:
    _ = options.choices  # Bad ones are refused before the source is opened.
    with open_headers(given, *options.reading) as source:
        return Conversion(given, source, options).plan_text()


def _output(given: str, options: Options, choices: Choices) -> Path:
    return options.output or Path(f"{source_name(given).rpartition('/')[2]}-{choices.label}")


class Conversion:
    """One conversion, which is planned on construction. Only `run` writes."""

    def __init__(self, given: str, source: Source, options: Options) -> None:
        self._source, self._options = source, options
        if options.experts_from:
            source.take_experts_from(
                open_source(options.experts_from, mtp=bool(source.model.mtp), rest=source)
            )
        self._choices, self._reasons = choose(source, options.choices)
        self._named = self._choices if options.choices.target == AUTO else options.choices
        self.output = _output(given, options, self._named)
        if source.location.path.resolve().is_relative_to(self.output.resolve()):
            raise InputError(
                f"{self.output} holds the source itself. Choose another place with -o."
            )
        self._files = plan_files(source, self._choices)
        self._planned = digest(repr((self._files, self._choices.size or "")))
        self._pack_bytes = PackWriter(self.output, self._files).nbytes
        self._calibration = self._calibration_text()
        self._calibration_tokens = sum(map(len, self._calibration))
        parity = texts.load_sequences(texts.PARITY, source, PARITY_TOKENS)
        parity_tokens = sum(map(len, parity)) if options.parity else 0
        # Each kind of document in the text has its turn.
        stride = max(1, round(self._calibration_tokens / SENSITIVITY_TOKENS))
        self._measured = self._calibration[::stride] if self._choices.size else []
        tokens = self._calibration_tokens, parity_tokens, sum(map(len, self._measured))
        self._costs = estimate(source, self._files, *tokens)
        wanted = usable_threads(options.threads)
        self._threads = self._costs.threads_within(options.max_memory or usable_memory(), wanted)
        if self._threads < wanted:
            notice(f"Using {self._threads} threads, not {wanted}, to stay within the memory.")

    def plan_text(self) -> str:
        source, costs, threads = self._source, self._costs, self._threads
        disk, free = self._pack_bytes + costs.scratch_disk, free_bytes(self.output)
        shortage = ": too little" if disk > free else ""
        duration = duration_text(costs.seconds(threads) + 1)
        least = duration_text(costs.seconds(sys.maxsize) + 1)
        download = source.location.download_bytes
        unused = "".join(
            f"; {count:,} of {sort} left out" for sort, count in source.left_out.items()
        )
        text = self._options.calibration or "built-in text"
        calibration = f"{self._calibration_tokens:,} tokens of {text}, for calibration"
        lines = {
            "Source": f"{source.location.name} ({source.family}, {size_text(source.nbytes)})",
            **({"Download": size_text(download)} if download else {}),
            "Tensors": f"{source.tensor_count - source.left_out.total():,} converted{unused}",
            **({"Text": calibration} if self._calibration else {}),
            "Pack": f"{self.output} ({self._named.label}, {size_text(self._pack_bytes)})",
            "Memory": f"up to {size_text(costs.memory(threads))}",
            "Disk": f"{size_text(disk)}, of {size_text(free)} free{shortage}",
            "Time": f"about {duration} on {threads} thread{'s' * (threads > 1)}; {least} is serial",
        }
        return "\n".join(
            [
                *(f"{label:9}{text}" for label, text in lines.items()),
                *self._reasons,
                *([_GUESSED] if self._measured else []),
                preview.encoding_table(source, self._files),
                *preview.advice(source, self._choices, self._files),
                *source.notes,
            ]
        )

    def require_room(self, held: int = 0) -> None:
        require_room(self.output, self._pack_bytes + self._costs.scratch_disk - held)

    def run(self, cluster: Cluster | None) -> dict[str, Any] | None:
        """Returns the parity report, if one was asked for."""
        identity = self._identity()
        text_files = [TOKENIZER_FILE, *[TEMPLATE_FILE] * bool(self._source.text.template)]
        check_destination(self.output, self._options.force, [*self._files, *text_files])
        with Staging(self.output) as staging:
            journal = Journal(staging, identity)
            self.require_room(sum(512 * file.stat().st_blocks for file in journal.pack.glob("*")))
            notice(self.plan_text())
            try:
                if not journal.checksums:
                    require_complete(self._source, self._threads, self._options.allow_zeros)
                if self._measured:
                    self._allot_bits(journal)
                writer = PackWriter(journal.pack, self._files)
                writer.allocate()
                if cluster:
                    cluster.attach(self._site(journal.pack))
                packer = Packer(self._source, writer)
                pack_weights(packer, journal, self._calibration, self._threads, cluster)
                report = self._finish(writer, journal.checksums)
            except DamagedTensorError:
                staging.keep = False
                raise
            except BaseException:
                if staging.keep:
                    notice(f"What is done stays in {staging.folder}. The same command resumes.")
                raise
            if self._identity() != identity:
                staging.keep = False
                raise InputError("The source changed while it was being converted. Run this again.")
            if report:
                notice(summary(report))
            publish_pack(staging, journal.pack, self._options.force)
        return report

    def _allot_bits(self, journal: Journal) -> None:
        if not journal.sensitivity:
            from ktconvert.quantize.sensitivity import measure_sensitivity  # Brings in torch.

            given = self._source, self._measured, self._threads, journal.scratch / "sensitivity"
            journal.record_sensitivity(measure_sensitivity(*given))
        self._choices = replace(self._choices, sensitivity=tuple(journal.sensitivity.items()))
        self._files = plan_files(self._source, self._choices)
        notice(f"By their measured effect:\n{preview.encoding_table(self._source, self._files)}")

    def _calibration_text(self) -> list[list[int]]:
        chosen = self._options.calibration
        if chosen == "none":
            return []
        if not calibrated_weights(self._source.model, storages(self._files)):
            if chosen:
                notice("No tensor of this pack is calibrated: --calibration is unused.")
            return []
        path = Path(chosen or texts.CALIBRATION)
        sequences = texts.load_sequences(path, self._source, self._options.calibration_tokens)
        # Unrotated, the sink's one huge input meets a single weight of each row.
        if not self._choices.preset.rotates and not self._source.text.tokenizer.encode(""):
            sequences += texts.openings(sequences)
        return sequences

    def _identity(self) -> dict[str, str]:
        return {
            "the source": digest(list(map(stamp, self._source.files))),
            "the tensors' encodings": self._planned,
            "the calibration text": digest(self._calibration),
            "ktconvert's version": importlib.metadata.version("ktrt"),
        }

    def _site(self, folder: Path) -> Site:
        config = self._options.config
        if config and config.exists():
            config = config.absolute()
        locations = self._source.location, self._source.experts_location
        source, *experts = (str(each.path.absolute()) for each in locations if each)
        mmproj, mtp = self._options.mmproj, bool(self._source.model.mtp)
        mmproj = mmproj.absolute() if mmproj else None
        return Site(source, config, tuple(experts), self._choices, folder, mmproj, mtp)

    def _description(self) -> Description:
        source, text = self._source, self._source.text
        origin = {
            "name": source.location.name,
            "revision": source.location.revision,
            "format": source.format,
            "kinds": source_kinds(source),
            "calibration_tokens": self._calibration_tokens,
        }
        config, target = source.model.config.used, self._named.label
        return Description(
            source.family, target, config, text.generation, text.special_tokens, origin
        )

    def _finish(self, writer: PackWriter, checksums: dict[str, str]) -> dict[str, Any] | None:
        source, description = self._source, self._description()
        writer.add_file(TOKENIZER_FILE, source.text.tokenizer_json.encode())
        if source.text.template_source is not None:
            writer.add_file(TEMPLATE_FILE, source.text.template_source.encode())
        pack = Pack(writer.folder, writer.manifest(description, checksums))
        device = Device(self._threads)
        tokens = texts.load_sequences(texts.PARITY, source, probe.TOKENS)[0]
        tower = source.model.tower
        image = picture.patches(tower, *probe.IMAGE_GRID) if tower else None
        writer.add_file(PROBE_FILE, probe.record(device, pack, source.model, tokens, image))
        report = None
        if self._options.parity:
            from ktconvert.parity.report import measure, report_files  # Brings in torch.

            report = measure(source, pack, device, None, self._options.allow_high_perplexity)
            for name, content in report_files(report).items():
                writer.add_file(name, content)
        manifest = writer.manifest(description, checksums, report["verdict"] if report else None)
        writer.add_file(MANIFEST_FILE, manifest.to_json().encode())
        return report
