"""The limits, and the findings that follow from them. docs/parity.md explains both."""

import math
import statistics
from collections.abc import Iterable, Iterator
from typing import Any

from ktformats.reader import Pack
from ktrt.models import FAMILIES
from ktrt.models.decoder import Decoder
from ktrt.models.layer import Layer
from ktrt.models.mtp import Mtp
from ktrt.models.vision import Tower
from ktrt.ops import Weight

Entry = dict[str, Any]

# Each limit is a multiple of the error that rounding explains, which rounding.py simulates.
# Calibration moves weights further, to bring outputs closer.
WEIGHTS_FACTOR = 2.4
ROW_FACTOR = 4.0  # Among millions of rows, some stray far by chance.
OUTPUTS_FACTOR = 2.0
EXPERT_FACTOR = 2.9  # One expert is measured on few tokens, and may gain nothing from calibration.
KL_FACTOR = 2.5
WARN_SHARE = 0.75
NEAREST_STEPS = 0.501  # Rounding to nearest is off by half a step.
ABSURD_PERPLEXITY = 100.0
ABSURD_KL = 0.4  # Even where rounding explains it, this is no longer the same model.
# Whoever asks for fewer than 4 bits accepts more: the ceiling doubles for each bit less.

_FLOAT_ERROR = 2e-4  # Sums in another order, and the kernels' own exponentials.
_STRAY_KL = 0.5  # In all: the least difference can send a token to other experts.


def _limit(expected: float, factor: float = OUTPUTS_FACTOR) -> float:
    return factor * max(expected, _FLOAT_ERROR)


def _severity(value: float, limit: float) -> str | None:
    return None if value <= WARN_SHARE * limit else "warn" if value <= limit else "fail"


def _weight_check(measured: Entry, factor: float, where: str) -> tuple[str | None, str]:
    error, limit = measured["error"], factor * measured["expected"]
    return _severity(error, limit), f"is off by {error:.3g}{where}, where the limit is {limit:.3g}"


def _nan_as_infinity(error: float) -> float:
    return error if error >= 0 else float("inf")


def _finding(severity: str, layer: int | None, tensor: str | None, message: str, fix: str) -> Entry:
    return {"severity": severity, "layer": layer, "tensor": tensor, "message": message, "fix": fix}


class Judge:
    """Adds the limits to a report's entries, and then its findings and verdict."""

    def __init__(self, report: Entry, model: Decoder, pack: Pack) -> None:
        self._report, self._model, self._pack = report, model, pack
        self._own_source = report["own_source"]
        self._tensors = {entry["name"]: entry for entry in report["tensors"]}

    def conclude(self, perplexity_fails: bool) -> Entry:
        local = [finding for entry in self._tensors.values() for finding in self._tensor(entry)]
        for index, layer in enumerate(self._model.layers):
            local += self._layer(self._report["layers"][index], layer, index)
        local.sort(key=lambda f: len(self._model.layers) if f["layer"] is None else f["layer"])
        findings = [*self._source(perplexity_fails), *local, *self._logits()]
        if self._model.mtp and self._report["mtp"]:
            findings += self._mtp(self._report["mtp"], self._model.mtp)
        if self._model.tower and self._report["vision"]:
            findings += self._tower(self._report["vision"], self._model.tower)
        findings.sort(key=lambda finding: finding["severity"] != "fail")
        verdict = findings[0]["severity"] if findings else "pass"
        return {"verdict": verdict, "findings": findings, **self._report}

    def _source(self, perplexity_fails: bool) -> Iterator[Entry]:
        for entry in self._tensors.values():
            if entry["misread"]:
                message = f"Two readers of the source disagree on {entry['name']}."
                fix = "No --set helps: this is a fault in ktconvert. Please report it."
                yield _finding("fail", entry["layer"], entry["name"], message, fix)
        perplexity = self._report["logits"]["perplexity_source"]
        if perplexity <= ABSURD_PERPLEXITY:
            return
        if (other := self._report["other_perplexity"]) is not None and other <= ABSURD_PERPLEXITY:
            forms = ["on plain text", "on its own replies"]
            used, better = forms[::-1] if self._report["as_replies"] else forms
            message = (
                f"The source's own perplexity is {other:,.1f} {better}, but "
                f"{perplexity:,.0f} {used}, which the other figures are measured on."
            )
            fix = "Give --calibration, and verify's --text, the kind of text that it will serve."
            yield _finding("warn", None, None, message, fix)
        else:
            message = (
                f"The source's own perplexity is {perplexity:,.0f}, past {ABSURD_PERPLEXITY:.0f}: "
                "it is damaged, misread, or does not match its config or tokenizer."
            )
            fix = "No --set helps. For an untrained test model, pass --allow-high-perplexity."
            if FAMILIES[self._report["family"]].has_tower:
                fix = "A model that transcribes images may do so badly on text alone. Try an image."
            yield _finding("fail" if perplexity_fails else "warn", None, None, message, fix)

    def _tensor(self, entry: Entry) -> Iterator[Entry]:
        name, row = entry["name"], entry["worst_rows"][0]
        matrix = entry["worst_matrix"] or entry
        entry["limit"] = WEIGHTS_FACTOR * entry["expected"]
        of_expert = "" if row["expert"] is None else f" of expert {row['expert']}"
        checks = [
            _weight_check(entry, WEIGHTS_FACTOR, ""),
            _weight_check(matrix, WEIGHTS_FACTOR, f" in expert {matrix.get('expert')}"),
            _weight_check(row, ROW_FACTOR, f" in row {row['row']}{of_expert}"),
        ]
        if self._own_source and not (steps := entry["largest_steps"]) <= NEAREST_STEPS:
            checks.append(("fail", f"has a weight {steps:.3g} steps off, where the limit is half"))
        place = "" if entry["layer"] is None else f", in layer {entry['layer']},"
        for wanted in ("fail", "warn"):
            if cause := next((text for severity, text in checks if severity == wanted), None):
                message = f"Tensor {name}{place} {cause}."
                yield _finding(wanted, entry["layer"], name, message, self._fix(name, name))
                return

    def _layer(self, entry: Entry, layer: Layer, index: int | None) -> Iterator[Entry]:
        """Judges one layer, which is the MTP layer if there is no `index`."""
        place = "the MTP layer" if index is None else f"layer {index}"
        for sublayer in layer.sublayers:
            block, parts = sublayer.block, {sublayer.kind: sublayer.label}
            for key, what in (parts | ({"indexer": "indexer"} if block.selects else {})).items():
                error, limit = entry[f"{key}_error"], _limit(entry[f"{key}_expected"])
                entry[f"{key}_limit"] = limit
                yield from self._block(f"the {what} of {place}", error, limit, block.weights, index)
        routed = [w for each in layer.sublayers if each.block.routed for w in each.block.weights]
        yield from self._experts(entry, routed, place, index)

    def _experts(
        self, entry: Entry, weights: list[Weight], place: str, layer: int | None
    ) -> Iterator[Entry]:
        """Finds the worst expert against its limit, and the worst that rounded inputs spoil."""
        errors, expected = entry["expert_errors"], entry["expert_expected"]
        usual = statistics.median(expected or [0.0])
        limits = entry["expert_limits"] = [_limit(max(e, usual), EXPERT_FACTOR) for e in expected]
        if errors:
            worst = max(range(len(errors)), key=lambda e: _nan_as_infinity(errors[e] / limits[e]))
            what = f"the expert numbered {worst} of {place}"
            yield from self._block(what, errors[worst], limits[worst], weights, layer)
        rounding = entry.get("input_rounding_errors")
        codecs = (self._pack.storage(each.name).codec for each in weights)
        if rounding and max(rounding) > max(codec.unrotated_input_limit for codec in codecs):
            worst = rounding.index(max(rounding))
            message = (
                f"The error of the expert numbered {worst} of {place} is {errors[worst]:.3g}. "
                f"KTransformers' rounding of inputs gives {rounding[worst]:.3g} even with the "
                "source's own weights."
            )
            fix = "No kt target avoids that. amxint8, which ktrt serves, rotates its inputs first."
            yield _finding("warn", layer, None, message, fix)

    def _block(
        self, what: str, error: float, limit: float, weights: list[Weight], layer: int | None = None
    ) -> Iterator[Entry]:
        if severity := _severity(error, limit):
            suspect = self._suspect(weights)
            message = (
                f"The error of {what} is {error:.3g}, where the limit is {limit:.3g}. "
                f"Its least exact tensor is {suspect}."
            )
            block = suspect.rpartition(".")[0]
            pattern = f"{block}.*" if "." in block else suspect
            yield _finding(severity, layer, suspect, message, self._fix(pattern, suspect))

    def _mtp(self, entry: Entry, mtp: Mtp) -> Iterator[Entry]:
        error, logits = entry["projection_error"], entry["logits"]
        limit = entry["projection_limit"] = _limit(entry["projection_expected"])
        yield from self._block("the MTP layer's projection", error, limit, mtp.projections)
        yield from self._layer(entry, mtp.layer, None)
        limit = self._kl_limit(logits)
        if severity := _severity(logits["kl_mean"], limit):
            suspect = self._suspect(mtp.weights)
            message = (
                f"The MTP layer's mean KL divergence is {logits['kl_mean']:.3g}, where the limit "
                f"is {limit:.3g}. Its least exact tensor is {suspect}."
            )
            yield _finding(severity, None, suspect, message, self._fix("mtp.*", suspect))
        # Bad drafts cost only time, so this is no reason to refuse the pack.
        own, main = logits["perplexity_source"], self._report["logits"]["perplexity_source"]
        if main <= ABSURD_PERPLEXITY and not own <= ABSURD_PERPLEXITY:
            message = (
                f"The perplexity of the source's MTP layer is {own:,.0f}, past "
                f"{ABSURD_PERPLEXITY:.0f}: it is damaged, misread, or not trained with this model."
            )
            fix = "Its drafts will seldom be accepted. --no-mtp leaves it out."
            yield _finding("warn", None, None, message, fix)

    def _tower(self, entry: Entry, tower: Tower) -> Iterator[Entry]:
        for own, stage in zip(entry["stages"], tower.stages, strict=True):
            own["limit"] = _limit(own["expected"])
            yield from self._block(stage.name, own["error"], own["limit"], stage.weights)
        error, limit = entry["output_error"], _limit(entry["output_expected"])
        if severity := _severity(error, limit):
            suspect = self._suspect(tower.weights)
            message = (
                f"The error of the vision tower's output is {error:.3g}, "
                f"where the limit is {limit:.3g}."
            )
            yield _finding(severity, None, suspect, message, self._fix("vision.*", suspect))

    def _logits(self) -> Iterator[Entry]:
        logits = self._report["logits"]
        divergence, limit = logits["kl_mean"], self._kl_limit(logits)
        if severity := _severity(divergence, limit):
            drifts = [0.0, *(entry["drift"] for entry in self._report["layers"])]
            index = max(range(len(drifts) - 1), key=lambda i: drifts[i + 1] - drifts[i])
            suspect = self._suspect(self._model.layers[index].weights)
            message = (
                f"The mean KL divergence is {divergence:.3g}, where the limit is {limit:.3g}. The "
                f"drift grows most in layer {index}, whose least exact tensor is {suspect}."
            )
            fix = self._fix(f"layers.{index}.*", suspect)
            yield _finding(severity, index, suspect, message, fix)

    def _kl_limit(self, logits: Entry) -> float:
        explained = KL_FACTOR * (logits["kl_expected"] + _STRAY_KL / self._report["tokens"])
        bulk = [w for w in self._model.main_weights if w.role == "expert"]
        widths = [self._pack.storage(weight.name).codec.bits for weight in bulk]
        bits = statistics.fmean(widths, [math.prod(weight.shape) for weight in bulk])
        logits["kl_limit"] = min(explained, ABSURD_KL * 2 ** max(0, 4 - bits))
        return float(logits["kl_limit"])

    def _suspect(self, weights: Iterable[Weight]) -> str:
        errors = {weight.name: self._tensors[weight.name]["error"] for weight in weights}
        return max(errors, key=lambda name: _nan_as_infinity(errors[name]))

    def _fix(self, pattern: str, tensor: str) -> str:
        if not self._own_source:
            return "The loss may be that of the pack's own source. Convert this one instead."
        return self._pack.storage(tensor).codec.fix(pattern)
