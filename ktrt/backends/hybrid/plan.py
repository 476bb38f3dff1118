"""Decides what goes on which device, from sizes alone."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from ktformats.errors import InputError
from ktformats.reader import Pack
from ktrt.backends.gpu.batch import PAGE_TOKENS, pages_for
from ktrt.backends.gpu.holdings import is_paged, unit_bytes
from ktrt.backends.gpu.matrix import device_bytes, require_readable, runs_of, sent_bytes
from ktrt.backends.gpu.ops import MOST_INDEX_SCORES
from ktrt.console import size_text
from ktrt.ops import Ops, RowState, State, Watch, Weight

# For the driver's code, the graphs, and what the allocator cannot reuse.
_RESERVE_BYTES, _RESERVE_SHARE = 1 << 29, 0.03


class Layer(Protocol):
    weights: list[Weight]
    states: list[State]


class Network(Protocol):
    """What the backend needs to know of a model."""

    embedding: Weight
    head: Weight
    hidden_size: int
    vocab_size: int

    @property
    def layers(self) -> Sequence[Layer]: ...

    @property
    def outer_weights(self) -> list[Weight]: ...

    @property
    def top_k(self) -> int: ...

    def __call__(self, ops: Ops[Any], watch: Watch[Any]) -> Any: ...


def is_routed(weight: Weight) -> bool:
    return weight.role == "expert" and len(weight.shape) == 3


def routed(layer: Layer) -> list[Weight]:
    return [weight for weight in layer.weights if is_routed(weight)]


@dataclass(frozen=True)
class Wishes:
    batch_tokens: int
    context: int
    whole_context: bool  # Whether the cache must hold it.
    total_tokens: int | None
    most_running: int
    experts: int | None  # For each layer; None fills the memory.
    threshold: int  # A step of more tokens streams the other experts.
    draft_tokens: int = 0  # The longest draft. Each needs a slot.


@dataclass
class Share:
    """One device's."""

    device: torch.device
    free: int
    layers: range
    weights: list[Weight]  # But for routed experts.
    states: list[State]
    uses: dict[str, int] = field(default_factory=dict)

    @property
    def left(self) -> int:
        return self.free - sum(self.uses.values())

    def state_bytes(self, paged: bool) -> int:
        """Of one page, or of one slot."""
        return sum(unit_bytes(state) for state in self.states if is_paged(state) == paged)

    def __str__(self) -> str:
        uses = ", ".join(f"{size_text(size)} {name}" for name, size in self.uses.items() if size)
        return f"{self.device}, layers {self.layers[0]} to {self.layers[-1]}: {uses}"


class Plan:
    """Raises InputError if the wishes cannot be met.

    Each cache has a page or a slot more than the engine is given, for a batch's padding.
    """

    def __init__(
        self, pack: Pack, model: Network, free: Mapping[torch.device, int], wishes: Wishes
    ) -> None:
        require_readable(pack)
        self.wishes, self._pack, self._model = wishes, pack, model
        self._stacks = {i: own for i, layer in enumerate(model.layers) if (own := routed(layer))}
        self._counts = pack.routing_counts()
        self.shares = self._spread(free)
        self.experts: dict[int, list[int]] = {index: [] for index in self._stacks}
        self.run_bytes = self._largest_run() if wishes.threshold < wishes.batch_tokens else 0
        for share in self.shares:
            share.uses = {
                "dense weights": sum(self._bytes(w) * w.experts for w in share.weights),
                "experts": 0,
                "cache": 0,
                "streaming": 6 * self.run_bytes,  # Two buffers, and the steps of repacking one.
                "work space": self._work_bytes(share),
            }
            if wishes.experts is not None:
                self._place_experts(share)
        self.pages, self.slots = self._cache_units()
        for share in self.shares:
            paged, whole = share.state_bytes(True), share.state_bytes(False)
            share.uses["cache"] = (self.pages + 1) * paged + (self.slots + 1) * whole
            if share.left < 0:
                raise InputError(
                    f"The model needs {size_text(-share.left)} more than the "
                    f"{size_text(share.free)} that is free on {share}. Lower --gpu-experts, "
                    "--chunked-prefill-size, --max-model-len or --max-total-tokens, "
                    "add a device, or use --device cpu."
                )
            if wishes.experts is None:
                self._place_experts(share)

    def __str__(self) -> str:
        lines, running = ["GPU memory plan"], min(self.slots, self.wishes.most_running)
        lines += [f"  {share}; {size_text(share.left)} left free" for share in self.shares]
        lines.append(
            f"  The cache holds {self.pages * PAGE_TOKENS:,} tokens, for {running} requests."
        )
        if self._stacks:
            held = sum(map(len, self.experts.values()))
            every = sum(stacks[0].experts for stacks in self._stacks.values())
            how = "the most used" if self._counts else "evenly: the pack has no routing counts"
            lines.append(f"  {held:,} of {every:,} routed experts are on the GPU, {how}.")
            if held < every and self.run_bytes:
                lines.append(f"  The rest stream to it in steps of over {self.wishes.threshold:,}.")
            elif held < every:
                lines.append("  The rest never stream: no step can pass --gpu-prefill-threshold.")
        return "\n".join(lines)

    def _bytes(self, weight: Weight) -> int:
        return device_bytes(self._pack.storage(weight.name))

    def _expert_bytes(self, layer: int) -> int:
        return sum(map(self._bytes, self._stacks[layer]))

    def _spread(self, free: Mapping[torch.device, int]) -> list[Share]:
        """Runs of layers in proportion to the free memory. The last device has the head too."""
        model, count = self._model, len(self._model.layers)
        if len(free) > count:
            raise InputError(f"{count} layers cannot fill {len(free)} devices. Name fewer.")
        outer = [w for w in model.outer_weights if w == model.head or w != model.embedding]
        rooms = list(free.values())
        rooms[-1] -= sum(map(self._bytes, outer))
        sums = list(itertools.accumulate(max(1, room) for room in rooms))
        shares, first = [], 0
        for place, (device, size) in enumerate(free.items(), 1):
            stop = round(count * sums[place - 1] / sums[-1])
            stop = min(max(stop, first + 1), count - (len(free) - place))
            layers = model.layers[first:stop]
            weights = [w for layer in layers for w in layer.weights if not is_routed(w)]
            states = [state for layer in layers for state in layer.states]
            shares.append(Share(device, size, range(first, stop), weights, states))
            first = stop
        shares[-1].weights += outer
        return shares

    def _largest_run(self) -> int:
        sizes = {
            (sent_bytes(self._pack.storage(weight.name)), weight.experts)
            for stacks in self._stacks.values()
            for weight in stacks
        }
        return max((each * len(runs_of(range(count), each)[0]) for each, count in sizes), default=0)

    def _work_bytes(self, share: Share) -> int:
        """An estimate, from the floats that a token keeps alive in its widest block."""
        model, widths = self._model, [0]
        for weight in share.weights:
            if weight == model.head:
                widths.append(weight.shape[0])
            elif weight.role != "vector":
                widths.append(4 * weight.experts * max(weight.shape[-2:]))
        for stacks in self._stacks.values():
            widths.append(model.top_k * (3 * model.hidden_size + 4 * stacks[0].shape[1]))
        floats = self.wishes.batch_tokens * (8 * model.hidden_size + max(widths))
        if any(isinstance(state, RowState) for state in share.states):
            floats += 2 * MOST_INDEX_SCORES
        return 4 * floats + _RESERVE_BYTES + int(_RESERVE_SHARE * share.free)

    def _cache_units(self) -> tuple[int, int]:
        """A quarter of what is left, or half of what all the experts would leave."""
        wishes = self.wishes
        slots = wishes.most_running + wishes.draft_tokens
        pages = pages_for(wishes.context) * wishes.most_running
        for share in self.shares:
            wanting = [i for i in share.layers if i in self._stacks and wishes.experts is None]
            experts = sum(self._expert_bytes(i) * self._stacks[i][0].experts for i in wanting)
            budget = max(share.left // 4, (share.left - experts) // 2)
            slots = max(1, min(slots, budget // 2 // max(1, share.state_bytes(False))))
            budget -= slots * share.state_bytes(False)
            pages = min(pages, budget // max(1, share.state_bytes(True)))
        if wishes.total_tokens:
            return pages_for(wishes.total_tokens), slots
        return max(pages, pages_for(wishes.context) if wishes.whole_context else 1), slots

    def _place_experts(self, share: Share) -> None:
        """By the share of its layer's tokens that each gets; equal ones in turn over the layers."""
        ranked = []
        for layer in filter(self._stacks.__contains__, share.layers):
            counts = self._counts.get(layer) or [1] * self._stacks[layer][0].experts
            best = sorted(range(len(counts)), key=counts.__getitem__, reverse=True)
            total = max(1, sum(counts))
            ranked += [
                (-counts[expert] / total, rank, layer, expert)
                for rank, expert in enumerate(best[: self.wishes.experts])
            ]
        for *_, layer, expert in sorted(ranked):
            size = self._expert_bytes(layer)
            if self.wishes.experts is not None or size <= share.left:
                self.experts[layer].append(expert)
                share.uses["experts"] += size
