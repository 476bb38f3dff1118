"""Judges an agent's conversation by the record that scripted_serve.py kept of it."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from agent_cases import ANSWERS, QUESTIONS, Case

Record = list[dict[str, Any]]


def faults(case: Case, record: Record, outputs: list[str], prefill_seconds: float) -> Iterator[str]:
    for entry in record:
        if entry.get("status", 0) >= 400:
            yield f"{entry['route']} got a {entry['status']}."
    for answer, output in zip(ANSWERS, outputs, strict=False):
        if answer not in output:
            yield f"The agent did not print {answer!r}"
    turns, expected = _turns(record), len(case.steps) + len(ANSWERS)
    asked = sum(entry.get("submitted") == "main" for entry in record)
    if not asked == len(turns) == expected:
        yield f"{expected} requests were due, but {asked} came and {len(turns)} were answered."
        return
    if turns[0]["seconds"] < prefill_seconds:
        yield f"The first reply took only {turns[0]['seconds']:.0f} s."
    for step, turn in zip(case.steps, turns, strict=False):
        if isinstance(step.reply, dict) and step.reply["name"] not in turn["prompt"]:
            yield f"The prompt did not offer {step.reply['name']}."
    gains = [*(step.result for step in case.steps), QUESTIONS[1]]
    for number, (gain, (before, after)) in enumerate(zip(gains, pairwise(turns), strict=True), 2):
        if after["prompt"].count(gain) <= (before["prompt"] + before["reply"]).count(gain):
            yield f"Prompt {number} did not gain {gain!r}."
        if before["tokens"] - after["cached"] > case.uncached:
            yield (
                f"Prompt {number} had {after['cached']:,} tokens from the cache, "
                f"after a prompt of {before['tokens']:,}."
            )
    if ANSWERS[0] not in turns[-1]["prompt"]:
        yield "The second turn lost the first answer."


def summary(record: Record) -> str:
    first, *_ = turns = _turns(record)
    return (
        f"{sum('status' in entry for entry in record)} requests. The first prompt had "
        f"{first['tokens']:,} tokens and took {first['seconds']:,.0f} s. The second turn had "
        f"{turns[-1]['cached']:,} of {turns[-1]['tokens']:,} from the cache, "
        f"after a prompt of {turns[-2]['tokens']:,}."
    )


def _turns(record: Record) -> Record:
    return [entry for entry in record if entry.get("main")]
