"""What a conversion says before it starts."""

import math
from collections import Counter
from collections.abc import Iterator

from ktconvert.planning.encodings import Choices, Files, is_four_bit, is_searched, storages
from ktconvert.sources import Source
from ktformats.codecs import settable
from ktrt.console import size_text

_HARMLESS_BITS = 2  # With so many more than the source has, the second error is a sixteenth.
_REQUANTIZE = "--requantize gives rotated int4 experts: smaller, faster on AMX, less accurate."


def encoding_table(source: Source, files: Files) -> str:
    """What each kind of tensor becomes, and how it grows."""
    storage = storages(files)
    rows: dict[tuple[str, str], Counter[str]] = {}
    for weight in source.model.weights:
        rows.setdefault((source.kind(weight), storage[weight.name].encoding), Counter()).update(
            weights=math.prod(weight.shape),
            before=source.stored_bytes(weight),
            after=storage[weight.name].nbytes,
        )
    return "\n".join(
        f"  {kind:>8} to {encoding:12} {row['weights']:>15,} weights  "
        f"{size_text(row['before']):>10} to {size_text(row['after']):>10}  "
        f"{row['after'] / max(1, row['before']) - 1:+.0%}"
        for (kind, encoding), row in sorted(rows.items(), key=lambda item: -item[1]["weights"])
    )


def _rounded_twice(source: Source, files: Files) -> Iterator[str]:
    storage, weights = storages(files), source.model.weights
    twice = [
        weight
        for weight in weights
        if (bits := source.code_bits(weight))
        and bits < 8
        and is_searched(storage[weight.name])
        and storage[weight.name].codec.bits < bits + _HARMLESS_BITS
    ]
    if twice:
        share = sum(math.prod(w.shape) for w in twice) / sum(math.prod(w.shape) for w in weights)
        yield (
            f"{share:.0%} of the weights are rounded twice, which adds an error to the source's "
            "own. The model's original BF16 or FP8 safetensors, or else its Q8_0 GGUF, give a "
            "more accurate pack of this size."
        )


def advice(source: Source, choices: Choices, files: Files) -> Iterator[str]:
    target = choices.preset
    if target.for_ktransformers:
        method = choices.target.replace("kt-", "amx").upper()
        yield (
            f"Give it to KTransformers as --kt-weight-path, with --kt-method {method} "
            f"--kt-threadpool-count {choices.numa_nodes}."
        )
    narrow = settable()[target.expert].bits <= 4
    kept = sorted({s.encoding for s in storages(files).values() if s.codec.keeps_codes})
    if not any(map(source.code_bits, source.model.main_weights)):
        if choices.requantize:
            yield "The source has no integer or FP4 codes: --requantize is unused."
    elif choices.size or settable()[target.expert].bits < 4:
        yield from _rounded_twice(source, files)
    elif not narrow and not target.for_ktransformers:
        if is_four_bit(source):
            wasted = "The source has about 4 bits a weight, so the extra bits buy no accuracy."
            yield f"{wasted} --to amxint4 is as accurate, and smaller."
    elif any(storage.source_codes for storage in storages(files).values()):
        yield "Marlin keeps the source's symmetric 4-bit codes."
    elif choices.requantize or not target.rotates:
        yield "Rounding again adds an error to the source's own. The parity report shows it."
    else:
        exact = f"The source's codes are kept, as {', '.join(kept)}. " if kept else ""
        yield f"{exact}{_REQUANTIZE}"
