"""On a simulated clock, `--speculative auto` loses under 2%, and gains where it can.

Each workload is timed twice by the same cost model: with the planner, and as plain decode.
"""

import random
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ktrt
from engines import submit
from ktrt.engine.scheduler import Sequence
from ktrt.engine.speculation.auto import AutoPlanner
from ktrt.engine.speculation.costs import Step
from ktrt.engine.speculation.mtp import MtpDrafter
from ktrt.engine.speculation.planner import Odds
from ktrt.ops import Span
from tiny_models import random_tokens

STEP, CHUNK = 0.01, 512
# A step's cost in steps of one row, by its rows and its sequences.
COSTS = {
    "moe": lambda rows, _: 0.4 + 0.6 * 4 * (1 - 0.75**rows) + 0.02 * (rows - 1),
    "compute bound": lambda rows, _: rows,
    "flat": lambda rows, _: 1 + rows / 500,
    # On a GPU, one draft takes a whole batch out of its graph.
    "cliff": lambda rows, sequences: (1 + rows / 500) * (3 if rows > sequences else 1),
}


def prose(noise, length):
    return [noise.randrange(40) for _ in range(length)]


def novel(noise, length):
    return noise.sample(range(10**6), length)


def copies(noise, length, runs=(60,)):
    """After its first 200 tokens, it copies runs of them."""
    text = novel(noise, 200)
    while len(text) < length:
        run = noise.choice(runs)
        text += [*text[(at := noise.randrange(200 - run)) : at + run], noise.randrange(10**6)]
    return text[:length]


def near_misses(noise, length):
    """Each copy breaks off about when it has become convincing."""
    return copies(noise, length, (2, 3, 5, 8))


@dataclass
class Layer:
    """An MTP layer that costs a `share` of the model, and is right with a `chance`."""

    machine: "Machine"
    share: float
    chance: float
    runs: int = 0
    odds: Odds = field(default_factory=lambda: Odds(0.8))
    judged: dict = field(default_factory=dict)

    def note_pages(self, batch):
        self.machine.now += 2e-7 * len(batch)

    def usual_chances(self, most):
        return [self.odds.chance] * most

    def chances(self, sequence, most):
        if sequence in self.judged:
            self.odds.note(self.judged.pop(sequence))
        return self.usual_chances(most)

    def draft(self, batch, counts, only):
        machine, self.runs = self.machine, self.runs + 1
        rows = [sum(each.computed - span.start for each, span in batch if each in only)]
        rows += [sum(n > d for n in counts.values()) for d in range(1, max([0, *counts.values()]))]
        machine.now += sum(self.share * STEP * machine.cost(n, n) for n in rows)
        drafts = {}
        for each, count in counts.items():
            right = machine.texts[each][len(each.tokens) :][:count]
            drafts[each] = [t if machine.noise.random() < self.chance else 0 for t in right]
            self.judged[each] = drafts[each][0] == right[0]
        return drafts


class Machine:
    """Planning takes `thought` seconds for each sequence, and `indexing` when it first sees one."""

    def __init__(self, cost, layer=None, thought=2e-5, indexing=0.0, seed=0):
        self.cost, self.noise, self.now, self.texts = COSTS[cost], random.Random(seed), 0.0, {}
        self.layer = layer and Layer(self, *layer)
        # The first guess at the layer's cost is a tenth of the truth, as with a GPU.
        share = layer[0] / 10 if layer else 0
        self.planner = AutoPlanner(15, self.layer, 3, share, lambda: self.now)
        self._thought, self._indexing, self._indexed = thought, indexing, set()

    def speedup(self, text, batch=1, prompt=200, reply=1200, requests=1):
        """It is in tokens a second while the batch is full."""
        started, plain = self.now, 0.0
        for _ in range(requests):
            running = []
            for _ in range(batch):
                tokens = text(self.noise, prompt + reply)
                running.append(each := Sequence(tokens[:prompt], end=len(tokens)))
                self.texts[each] = tokens
                while not each.computed or each.remaining > 1:
                    plain += self._step([each], min(CHUNK, each.remaining))
            while all(len(each.tokens) < each.end for each in running):
                plain += self._step(running, 1)
        return plain / (self.now - started)

    def _step(self, running, length):
        """Returns the seconds that plain steps would take for the same tokens."""
        count, drafted = len(running), sum(len(each.draft) for each in running)
        rows, accepted, batch = count * length + drafted, 0, []
        for each in running:
            batch.append((each, Span(each.computed, length + len(each.draft), 1, ())))
            each.computed += length
            for guess in [*each.draft, None] if not each.remaining else ():
                each.tokens.append(self.texts[each][len(each.tokens)])
                if guess != each.tokens[-1]:
                    break
                each.computed, accepted = each.computed + 1, accepted + 1
            each.draft = []
        speed = STEP * self.noise.uniform(0.95, 1.05)
        self.now += (seconds := speed * self.cost(rows, rows - drafted))
        self.now += 3e-5  # For noting the step, which happens even while planning rests.
        self.planner.note_step(Step(count, length == 1, rows, drafted, accepted, seconds))
        for each, draft in self.planner.drafts(batch, self._rooms(running)).items():
            each.draft = draft
        return speed * self.cost(rows - drafted, rows - drafted) * (1 + accepted / count)

    def _rooms(self, running):
        for each in running:
            if each.remaining == 1 and len(each.tokens) < each.end:
                self.now += self._thought + self._indexing * (each not in self._indexed)
                self._indexed.add(each)
                yield each, min(15, each.end - len(each.tokens) - 1)


@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("text", [novel, prose, near_misses, copies])
@pytest.mark.parametrize("layer", [None, (0.016, 0.05), (0.25, 0.05), (1.0, 0.8)])
def test_one_sequence_loses_under_2_percent(cost, text, layer):
    assert Machine(cost, layer).speedup(text, reply=600) > 0.98


@pytest.mark.parametrize("cost", COSTS)
def test_a_large_batch_with_long_contexts_loses_under_2_percent(cost):
    """A search of 130,000 tokens takes 0.1 ms, and listing them 4 ms."""
    machine = Machine(cost, (0.25, 0.05), thought=1e-4, indexing=4e-3)
    assert machine.speedup(near_misses, batch=64, prompt=201, reply=500) > 0.98


@pytest.mark.parametrize("layer", [(0.016, 0.8), (0.25, 0.8), (0.25, 0.05)])
@pytest.mark.parametrize(("prompt", "reply", "requests"), [(8000, 10, 10), (210, 9, 80)])
def test_short_replies_lose_under_2_percent(layer, prompt, reply, requests):
    machine = Machine("moe", layer, indexing=4e-3)
    assert machine.speedup(near_misses, 1, prompt, reply, requests) > 0.98


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    cost=st.sampled_from(list(COSTS)),
    texts=st.permutations([prose, near_misses, copies]),
    layer=st.none() | st.tuples(st.floats(0.01, 1), st.floats(0, 1)),
    thought=st.floats(0, 1e-3),
    batch=st.integers(1, 3),
    seed=st.integers(0, 99),
)
def test_no_workload_loses_after_another(cost, texts, layer, thought, batch, seed):
    machine = Machine(cost, layer, thought, seed=seed)
    assert min(machine.speedup(text, batch, reply=1000) for text in texts[:2]) > 0.98


def test_copies_come_faster_even_after_a_bad_workload():
    """With every draft of 15 accepted, the gain would be 16 / 3.08."""
    machine = Machine("moe", (0.25, 0.05))
    machine.speedup(near_misses)
    assert machine.speedup(copies) > 3


def test_a_good_layer_drafts_prose_and_leaves_copies_to_ngrams():
    """One draft gives 1.9 tokens for 1.47 + 0.04 steps, and three give 3.4 for 2.1 + 0.12."""
    machine = Machine("moe", (0.04, 0.9))
    assert machine.speedup(novel) > 1.4
    assert machine.speedup(copies) > 3


def test_a_layer_stops_while_it_does_not_pay_and_starts_again():
    machine = Machine("moe", (0.04, 0.05))
    machine.speedup(novel)
    assert machine.layer.runs < 120
    machine.layer.chance = 0.9
    machine.speedup(novel)
    assert machine.speedup(novel) > 1.4


@pytest.mark.parametrize("kind", ["granitemoe", "qwen3_next+mtp"])
def test_the_default_drafts_and_changes_no_bit(tiny_pack, monkeypatch, kind):
    monkeypatch.setattr("ktrt.engine.speculation.budget.ALLOWANCE", 99)
    monkeypatch.setattr("ktrt.engine.speculation.costs.Costs.step", lambda *_: 1.0)
    replies, prompt = [], random_tokens(250) * 2
    for options in {"speculative": "off"}, {}:
        with ktrt.load(tiny_pack(kind), "cpu", **options) as model:
            replies.append(submit(engine := model._pipeline.engine, prompt, 90, logprobs=2)[1]())
    assert replies[0] == replies[1]
    assert engine.status().drafted_tokens
    assert any(isinstance(s, MtpDrafter) for s in engine._scheduler.cache.groups[0].stores) == (
        "mtp" in kind
    )
