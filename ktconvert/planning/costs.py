"""What a conversion will take in memory, disk and time. scripts/bench_size.py checks it."""

import math
from dataclasses import dataclass

from ktconvert.parity.picture import PARITY_GRID
from ktconvert.planning import rates
from ktconvert.planning.encodings import Files, calibrated_weights, is_searched, storages
from ktconvert.planning.serial import serial_seconds
from ktconvert.quantize.encode import OWN_HESSIAN_UP_TO
from ktconvert.sources import Source
from ktconvert.targets import BACKWARD_BATCHES
from ktconvert.texts import SEQUENCE_TOKENS
from ktformats.errors import InputError
from ktrt.backends.native.repack import copied_bytes
from ktrt.console import size_text
from ktrt.models.decoder import Decoder
from ktrt.ops import Weight

_MB = 1 << 20
_INTERPRETER_BYTES, _TORCH_BYTES = 150 * _MB, 350 * _MB
_SMALL_FILES_BYTES = 64 * _MB  # The tokenizer, the probe and the report.


@dataclass(frozen=True)
class Costs:
    shared_memory: int
    thread_memory: int
    scratch_disk: int
    parallel_seconds: float  # For one core.
    serial_seconds: float
    checksum_seconds: float  # These run beside the rest, and each tensor's on one thread.

    def seconds(self, threads: int) -> float:
        """Follows Amdahl's law."""
        return max(self.serial_seconds + self.parallel_seconds / threads, self.checksum_seconds)

    def memory(self, threads: int) -> int:
        return self.shared_memory + threads * self.thread_memory

    def threads_within(self, limit: int, wanted: int) -> int:
        if self.memory(1) > limit:
            raise InputError(
                f"This conversion needs {size_text(self.memory(1))} of memory, and may use "
                f"{size_text(limit)}. Raise --max-memory, or use fewer --calibration-tokens, "
                "--calibration none or --parity off."
            )
        return min(wanted, (limit - self.shared_memory) // self.thread_memory)


def estimate(
    source: Source,
    files: Files,
    calibration_tokens: int,
    parity_tokens: int,
    sensitivity_tokens: int = 0,
) -> Costs:
    model, storage = source.model, storages(files)
    matrices = [weight for weight in model.weights if len(weight.shape) > 1]
    calibrated = calibrated_weights(model, storage) if calibration_tokens else []
    row = 4 * model.residual_width
    layers = [*model.layers, model.mtp.layer] if model.mtp else model.layers

    piece = max(4 * weight.row_blocks()[0].stop * weight.shape[-1] for weight in matrices)
    shared = _INTERPRETER_BYTES + 2048 * source.tensor_count + 12 * len(source.text.tokenizer_json)
    # The probe and the parity report run one file's matrices at a time.
    shared += max(sum(map(copied_bytes, tensors.values())) for tensors in files.values())
    each = 6 * piece + 8 * _MB
    if calibration_tokens or parity_tokens:
        shared += _TORCH_BYTES
        outputs = max(
            sum(w.shape[-2] for w in sublayer.weights if w.multiplied)
            for layer in layers
            for sublayer in layer.sublayers
        )
        each += 3 * SEQUENCE_TOKENS * 4 * outputs
        # The two float walks keep a layer's matrices for MLA's heads.
        shared += max(sum(map(_kept_bytes, layer.weights)) for layer in layers)
        # A busy expert has twice its share of tokens, in the two float runs and their temporaries.
        share = max(
            (model.share_used(w) for w in matrices if w.role == "expert" and w.experts > 1),
            default=0,
        )
        each += int(48 * share * parity_tokens) * row
        # A native batch and its logits, with the exact and the rounded float ones.
        wide = SEQUENCE_TOKENS * 4 * (4 * outputs + 2 * model.vocab_size) if parity_tokens else 0
        phases = [12 * parity_tokens * row + wide]
        if calibrated:
            dense = max((w.shape[-1] for w in calibrated if w.experts == 1), default=0)
            widest = max(weight.shape[-1] for weight in calibrated)
            # One row is the copy that is being saved. An MTP layer also takes the last layer's.
            rows = 5 if model.mtp else 3
            hessians = 3 * 4 * widest**2
            phases.append(calibration_tokens * (rows * row + 8 * dense) + hessians)
            own = [w.shape[-1] for w in calibrated if w.experts > 1 and _has_own_hessian(w)]
            each += 3 * 4 * max(own, default=0) ** 2
        if sensitivity_tokens:
            phases.append(_backward_bytes(model, sensitivity_tokens, outputs))
        shared += max(phases)

    count = sum(math.prod(weight.shape) for weight in matrices)
    tower = set(model.tower.weights if model.tower else ())
    used = sum(math.prod(w.shape) * model.share_used(w) for w in matrices if w not in tower)
    searched = sum(math.prod(w.shape) for w in matrices if is_searched(storage[w.name]))
    feedback = sum(math.prod(weight.shape) * weight.shape[-1] for weight in calibrated)
    operations = feedback + 2 * used * (
        calibration_tokens + 4 * (parity_tokens + sensitivity_tokens)
    )
    if parity_tokens and model.mtp:  # The head runs again.
        operations += 4 * math.prod(model.head.shape) * parity_tokens
    if parity_tokens and model.tower:
        patches = len(model.tower.coordinates(*PARITY_GRID))
        operations += 4 * sum(math.prod(weight.shape) for weight in tower) * patches
    seconds = count / rates.PACKED_WEIGHTS + searched / rates.SEARCHED_WEIGHTS
    seconds += operations / rates.FLOAT_OPERATIONS + (
        count / rates.COMPARED_WEIGHTS if parity_tokens else 0
    )
    scratch = calibration_tokens * row * (3 + model.top_k) + 2 * row * model.hidden_size
    disk = _SMALL_FILES_BYTES + (scratch if calibrated else 0)
    # The sublayers' inputs are gone before the pack takes its room.
    inputs = 3 * len(model.layers) * sensitivity_tokens * row
    disk = max(disk, inputs - sum(each.nbytes for each in storage.values()))
    serial = serial_seconds(model, calibrated, calibration_tokens, parity_tokens)
    largest = sum(max((each.nbytes for each in own.values()), default=0) for own in files.values())
    return Costs(shared, each, disk, seconds, serial, largest / rates.CHECKSUMMED_BYTES)


def _backward_bytes(model: Decoder, tokens: int, outputs: int) -> int:
    """Some batches' graphs, or the whole text's inputs to a dense matrix with their Hessian."""
    dense = max(w.shape[-1] for w in model.main_weights if len(w.shape) == 2)
    heads = max((w.experts for w in model.main_weights if _kept_bytes(w)), default=0)
    graph = max(6 * outputs + 4 * heads * SEQUENCE_TOKENS, 4 * model.vocab_size) + 16 * dense
    batches = min(tokens, BACKWARD_BATCHES * SEQUENCE_TOKENS)
    return 4 * (
        tokens * (10 * model.residual_width + 2 * dense) + max(batches * graph, 3 * dense**2)
    )


def _kept_bytes(weight: Weight) -> int:
    return 8 * math.prod(weight.shape) if weight.role == "dense" and weight.experts > 1 else 0


def _has_own_hessian(weight: Weight) -> bool:
    return weight.name.endswith("down") or weight.shape[-1] <= OWN_HESSIAN_UP_TO
