"""The encodings of a pack of a given size."""

import math
import re
import statistics
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from ktconvert.planning.allocation import Option, allocate
from ktconvert.sources import Source
from ktformats.codecs import Int8
from ktformats.codecs.trellis import TRELLISES
from ktformats.errors import InputError
from ktformats.storage import Storage
from ktformats.writer import PackWriter
from ktrt import probe
from ktrt.console import size_text
from ktrt.models.decoder import Decoder
from ktrt.ops import Weight

Files = dict[str, dict[str, Storage]]  # Each file's tensors.

# int8 is rounded to nearest. This is the error of a trellis code that GPTQ would leave as harmful.
_INT8_NOISE = 1.5e-4
# Before it is measured, a dense weight is taken to matter so much more than an expert's in use.
_DENSE_PRIOR = 3.0


class TooSmallError(InputError):
    def __init__(self, size: int, least: int) -> None:
        unit, name = (1e6, "MB") if least > 1e8 else (1e3, "KB")
        super().__init__(
            f"No pack of this model fits in {size_text(size)}: with 2 bits for every weight it "
            f"takes {size_text(least)}. Give a --size of at least {math.ceil(least / unit)}{name}."
        )
        self.least = least


def folder_bytes(source: Source, files: Files) -> int:
    """At least the size of the pack's whole folder."""
    return PackWriter(Path(), files).nbytes + small_files_bytes(source)


def small_files_bytes(source: Source) -> int:
    """At least the size of the tokenizer, the manifest, the probe and the parity report."""
    model, text = source.model, source.text
    layers = [*model.layers, model.mtp.layer] if model.mtp else model.layers
    experts = sum(layer.routed.gate.experts for layer in layers if layer.routed)
    floats = probe.TOKENS * ((len(layers) + 2) * (model.residual_width + 64) + experts)
    floats += 2 * model.vocab_size * (2 if model.mtp else 1)
    if tower := model.tower:
        widths = [max(weight.shape[-1] for weight in tower.weights)] * (len(tower.stages) + 1)
        floats += len(tower.coordinates(*probe.IMAGE_GRID)) * sum(widths)
    described = 64_000 + 2500 * len(model.weights) + 400 * experts
    return (
        len((text.tokenizer_json + (text.template_source or "")).encode()) + 4 * floats + described
    )


def fit_to_size(
    source: Source,
    files: Files,
    free: list[Weight],
    size: int,
    measured: Mapping[str, float],
    keep_codes: bool,
) -> Files:
    """Gives `files` with other encodings for the `free` weights, in a folder of at most `size`."""
    model, sensitivity = source.model, _sensitivity(source.model, measured)
    effects = {weight: effect for weight in free if (effect := sensitivity(weight)) is not None}
    candidates = {weight: list(_candidates(source, weight, keep_codes)) for weight in effects}
    options = [
        [
            Option(s.nbytes, s.nbytes * share_read(model, weight), noise * effects[weight])
            for s, noise in own
        ]
        for weight, own in candidates.items()
    ]

    def plan(budget: int) -> tuple[Files, int]:
        picks = zip(candidates.items(), allocate(options, budget), strict=True)
        chosen = {weight.name: own[at][0] for (weight, own), at in picks}
        mixed = {f: {n: chosen.get(n, s) for n, s in own.items()} for f, own in files.items()}
        return mixed, sum(storage.nbytes for storage in chosen.values())

    smallest, spent = plan(0)
    if (least := folder_bytes(source, smallest)) > size:
        raise TooSmallError(size, least)
    budget = spent + size - least
    while True:  # Alignment and the files' headers change a little with the encodings.
        mixed, spent = plan(budget)
        if (excess := folder_bytes(source, mixed) - size) <= 0:
            return mixed
        budget = spent - excess


def share_read(model: Decoder, weight: Weight) -> float:
    """The share of a weight's bytes that decoding one token reads."""
    return 0 if weight is model.embedding and weight is not model.head else model.share_used(weight)


def _candidates(
    source: Source, weight: Weight, keep_codes: bool
) -> Iterator[tuple[Storage, float]]:
    """Each with its squared error, as a share of the weights' squares."""
    for codec in TRELLISES:
        yield Storage.usual(weight.shape, codec.encoding), codec.noise
    yield Storage.usual(weight.shape, Int8.encoding), _INT8_NOISE
    if keep_codes and (exact := source.exact_storage(weight)):
        yield exact, 0.0


def _sensitivity(model: Decoder, measured: Mapping[str, float]) -> Callable[[Weight], float | None]:
    """None is for a weight whose effect no gradient shows, such as an indexer's."""
    alike: dict[str, list[float]] = {}
    for name, value in measured.items():
        alike.setdefault(re.sub(r"^layers\.\d+\.", "mtp.", name), []).append(value)

    def of(weight: Weight) -> float | None:
        # A short text would not show what the pooled rows matter in a long one.
        if re.search(r"\.(indexer|compressor|ngrams)\.|projection$", weight.name):
            return None
        if not measured:
            used = math.prod(weight.shape) * model.share_used(weight)
            return used * (_DENSE_PRIOR if weight.role == "dense" else 1)
        if weight.name in measured:
            # An expert that the text never reached still gets the bytes that are left over.
            return max(measured[weight.name], 1e-30)
        return statistics.median(alike[weight.name]) if weight.name in alike else None

    return of
