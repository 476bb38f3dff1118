"""Checks every candidate, walks each model through the text once, and gathers the figures."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ktconvert import texts
from ktconvert.comparison import kinship, scores
from ktconvert.comparison.candidates import Candidate, GgufCandidate, PackCandidate, find, spellings
from ktconvert.comparison.runners import FloatRunner
from ktconvert.sources import Source, open_headers, open_source
from ktconvert.targets import PARITY_TOKENS
from ktconvert.workers import torch_workers
from ktformats.errors import InputError
from ktrt.backends.native.device import Device, usable_threads
from ktrt.console import notice, progress

_SAMPLED_TOKENS = 16  # For the check of the embedding.


def measure(
    given_source: str, given: Sequence[str], text: Path | None, threads: int | None
) -> dict[str, Any]:
    if not given:
        raise InputError("There is nothing to compare. Give at least one pack or GGUF.")
    locations = {each: find(each) for each in given}
    device = Device(usable_threads(threads))
    # Whatever the headers rule out is refused before the source is downloaded.
    with open_headers(given_source, mtp=False) as source:
        passages = texts.load_passages(text or texts.PARITY, source, PARITY_TOKENS)
        sequences = [passage.tokens for passage in passages]
        used = spellings(source.text.tokenizer_json, sorted({t for s in sequences for t in s}))
        candidates: list[Candidate] = []
        for each, location in locations.items():
            opened = GgufCandidate(each, location, source) if location else PackCandidate(each)
            kinship.require_same_definition(opened, source, used)
            if opened.model.context < (longest := max(map(len, sequences))):
                raise InputError(
                    f"{each} has a context of {opened.model.context} tokens, and the text has a "
                    f"sequence of {longest}. Give --text a JSONL file of shorter records."
                )
            candidates.append(opened)
    if source.location.download_bytes:
        source = open_source(given_source, mtp=False)
    if (tokens := sum(map(len, sequences))) >= PARITY_TOKENS - 1:
        notice(f"The first {tokens:,} tokens of the text are compared.")
    entries = [candidate.facts() for candidate in candidates]
    names = Counter(entry["name"] for entry in entries)
    scored = _run(source, candidates, passages, device)
    group, unit = scores.groups(passages)
    for entry, own in zip(entries, scored, strict=True):
        entry["name"] = entry["path" if names[entry["name"]] > 1 else "name"]
        entry |= _figures(own, scored[0], group)
    return {
        "source": source.location.name,
        "source_bytes": source.nbytes,
        "text": text.name if text else "built-in",
        "tokens": len(group),
        "error_groups": int(group[-1]) + 1,
        "error_unit": unit,
        "kernels": device.kernels,
        "perplexity_source": _for_json(_perplexity(scored[0].source_loss)),
        "candidates": entries,
    }


def _run(
    source: Source,
    candidates: Sequence[Candidate],
    passages: Sequence[texts.Passage],
    device: Device,
) -> list[scores.Scores]:
    sequences = [passage.tokens for passage in passages]
    with torch_workers(device.threads) as workers:
        original = FloatRunner(source, workers)
        runners = [candidate.runner(device, workers) for candidate in candidates]
        # Control tokens lie at either end of a vocabulary, and their rows may be all but zero.
        ids = sorted({token for sequence in sequences for token in sequence})
        sample = ids[max(0, (len(ids) - _SAMPLED_TOKENS) // 2) :][:_SAMPLED_TOKENS]
        expected = original.embed(sample)
        for candidate, runner in zip(candidates, runners, strict=True):
            kinship.require_same_embedding(candidate, source, runner.embed(sample), expected)
        for candidate in candidates:
            candidate.check_weights(device.threads)
        walked = []
        for index, runner in enumerate([original, *runners]):
            label = f"Running {index} of {len(runners)}" if index else "Running the source"
            with progress(label, len(runner.model.layers)) as advance:
                walked.append((runner, runner.walk(sequences, advance)))
        with progress("Scoring", sum(passage.scored for passage in passages)) as advance:
            return scores.score(walked[0], walked[1:], passages, workers, advance)


def _figures(own: scores.Scores, first: scores.Scores, group: np.ndarray) -> dict[str, Any]:
    with np.errstate(all="ignore"):  # A broken candidate must not cost the others their scores.
        mean, error = scores.ratio(own.divergence, np.ones(len(group)), group)
        ratio, ratio_error = scores.ratio(own.divergence, first.divergence, group)
        figures = {
            "kl_mean": mean,
            "kl_error": error,
            "kl_ratio": ratio,
            "kl_ratio_error": ratio_error,
            "kl_p99": float(np.quantile(own.divergence, 0.99)),
            "top1_agreement": float(own.same_top.mean()),
            "perplexity": _perplexity(own.loss),
        }
    return {key: _for_json(value) for key, value in figures.items()}


def _perplexity(losses: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(losses.mean()))


def _for_json(value: float) -> float | None:
    return float(f"{value:.6g}") if math.isfinite(value) else None
