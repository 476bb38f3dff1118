"""Decides what goes on which device, from sizes alone."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from ktformats.errors import InputError
from ktrt.backends.contents import Contents
from ktrt.backends.gpu.batch import PAGE_TOKENS, pages_for
from ktrt.backends.gpu.matrix import device_bytes, runs_of, sent_bytes
from ktrt.backends.gpu.ops import MOST_INDEX_SCORES
from ktrt.backends.gpu.tensors import state_bytes
from ktrt.console import size_text
from ktrt.kv_cache.group import Capacity
from ktrt.kv_cache.kinds import block_bytes, fitted, slot_count, total_bytes
from ktrt.ops import HEAD, Gated, Ops, Residual, RowState, State, Watch, Weight

# For the driver's code, the graphs, and what the allocator cannot reuse.
_RESERVE_BYTES, _RESERVE_SHARE = 1 << 29, 0.03


HOST = torch.device("cpu")


class Block(Protocol):
    states: Sequence[State]
    selects: int
    on_host: bool
    reuses_selection: bool

    @property
    def routed(self) -> Gated | None: ...


class Sublayer(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def block(self) -> Block: ...

    @property
    def weights(self) -> list[Weight]: ...

    def __call__(self, ops: Ops[Any], x: Residual[Any]) -> Residual[Any]: ...


class Layer(Protocol):
    @property
    def sublayers(self) -> Sequence[Sublayer]: ...


class Network(Protocol):
    """What the backend needs to know of a model."""

    embedding: Weight
    head: Weight
    hidden_size: int
    vocab_size: int

    @property
    def layers(self) -> Sequence[Layer]: ...

    @property
    def sublayers(self) -> Sequence[Sublayer]: ...

    @property
    def outer_weights(self) -> list[Weight]: ...

    @property
    def residual_width(self) -> int: ...

    @property
    def top_k(self) -> int: ...

    def __call__(self, ops: Ops[Any], watch: Watch[Any]) -> Any: ...


@dataclass(frozen=True)
class PlanOptions:
    batch_tokens: int
    context: int
    whole_context: bool  # Whether the cache must hold it.
    total_tokens: int | None
    max_running: int
    experts: int | None  # For each layer; None fills the memory.
    threshold: int  # A step of more tokens streams the other experts.
    draft_tokens: int = 0  # The longest draft.


@dataclass
class DevicePlan:
    """What one GPU holds."""

    device: torch.device
    free: int
    layers: list[int] = field(default_factory=list)  # Those that it has a sublayer of.
    weights: list[Weight] = field(default_factory=list)  # All but routed experts.
    states: list[State] = field(default_factory=list)
    stacks: dict[int, Gated] = field(default_factory=dict)  # Routed experts, by layer.
    uses: dict[str, int] = field(default_factory=dict)

    @property
    def left(self) -> int:
        return self.free - sum(self.uses.values())

    def __str__(self) -> str:
        uses = ", ".join(f"{size_text(size)} {name}" for name, size in self.uses.items() if size)
        layers = f", layers {self.layers[0]} to {self.layers[-1]}" if self.layers else ""
        return f"{self.device}{layers}: {uses}"


class Plan:
    """Raises InputError if the options cannot be met.

    `placement` gives the device of each sublayer, which may be HOST, and the GPU of HEAD.
    Each cache has a page or a slot more than the engine is given, for a batch's padding.
    """

    def __init__(
        self,
        pack: Contents,
        model: Network,
        free: Mapping[torch.device, int],
        options: PlanOptions,
        placement: Mapping[str, torch.device] | None = None,
    ) -> None:
        weights = [*model.outer_weights, *(w for each in model.sublayers for w in each.weights)]
        if owner := max(pack.storage(weight.name).codec.only_for for weight in weights):
            raise InputError(
                f"This pack is laid out for {owner}, and our GPU kernels do not read it. "
                "Convert with --to amxint4+marlin, or use --device cpu."
            )
        self.options, self._pack, self._model = options, pack, model
        self._counts = pack.routing_counts()
        self._head = [w for w in model.outer_weights if w == model.head or w != model.embedding]
        self.placement = placement or self._spread(free)
        self.parts = self._gather(free)
        self._stacks = {i: own for part in self.parts for i, own in part.stacks.items()}
        self.experts: dict[int, list[int]] = {index: [] for index in self._stacks}
        self.run_bytes = self._largest_run() if options.threshold < options.batch_tokens else 0
        for part in self.parts:
            part.uses = {
                "dense weights": sum(self._bytes(w) * w.experts for w in part.weights),
                "experts": 0,
                "cache": 0,
                "streaming": 6 * self.run_bytes,  # Two buffers, and the steps of repacking one.
                "work space": self._work_bytes(part),
            }
            if options.experts is not None:
                self._place_experts(part)
        self.capacity = self._capacity()
        for part in self.parts:
            sizes = block_bytes(part.states, state_bytes)
            part.uses["cache"] = total_bytes(sizes, self.capacity) + sum(sizes.values())
            if part.left < 0:
                raise InputError(
                    f"The model needs {size_text(-part.left)} more than the "
                    f"{size_text(part.free)} that is free on {part}. Lower --gpu-experts, "
                    "--chunked-prefill-size, --max-model-len or --max-total-tokens, "
                    "add a device, or use --device cpu."
                )
            if options.experts is None:
                self._place_experts(part)

    def __str__(self) -> str:
        lines, running = ["GPU memory plan"], min(self.capacity.slots, self.options.max_running)
        lines += [f"  {part}; {size_text(part.left)} left free" for part in self.parts]
        tokens = self.capacity.pages * PAGE_TOKENS
        lines.append(f"  The cache holds {tokens:,} tokens, for {running} requests.")
        if self._stacks:
            held = sum(map(len, self.experts.values()))
            every = sum(stacks.gate.experts for stacks in self._stacks.values())
            how = "the most used" if self._counts else "evenly: the pack has no routing counts"
            lines.append(f"  {held:,} of {every:,} routed experts are on the GPU, {how}.")
            if held < every and self.run_bytes:
                lines.append(
                    f"  The rest stream to it in steps of over {self.options.threshold:,}."
                )
            elif held < every:
                lines.append("  The rest never stream: no step can pass --gpu-prefill-threshold.")
        return "\n".join(lines)

    def _bytes(self, weight: Weight) -> int:
        return device_bytes(self._pack.storage(weight.name))

    def _expert_bytes(self, layer: int) -> int:
        return sum(map(self._bytes, self._stacks[layer].matrices))

    def _spread(self, free: Mapping[torch.device, int]) -> dict[str, torch.device]:
        """Gives runs of layers in proportion to the free memory. The last device has the head."""
        layers, count = self._model.layers, len(self._model.layers)
        if len(free) > count:
            raise InputError(f"{count} layers cannot fill {len(free)} devices. Name fewer.")
        rooms = list(free.values())
        rooms[-1] -= sum(map(self._bytes, self._head))
        sums = list(itertools.accumulate(max(1, room) for room in rooms))
        placement, first = {HEAD: list(free)[-1]}, 0
        for place, device in enumerate(free, 1):
            stop = round(count * sums[place - 1] / sums[-1])
            stop = min(max(stop, first + 1), count - (len(free) - place))
            own = (sublayer for layer in layers[first:stop] for sublayer in layer.sublayers)
            placement |= {each.name: HOST if each.block.on_host else device for each in own}
            first = stop
        return placement

    def _gather(self, free: Mapping[torch.device, int]) -> list[DevicePlan]:
        parts = {device: DevicePlan(device, size) for device, size in free.items()}
        for index, layer in enumerate(self._model.layers):
            for sublayer in layer.sublayers:
                if (device := self.placement[sublayer.name]) == HOST:
                    continue
                part = parts[device]
                part.layers += [] if index in part.layers else [index]
                routed = sublayer.block.routed
                stacks = routed.matrices if routed else []
                part.weights += [weight for weight in sublayer.weights if weight not in stacks]
                part.states += sublayer.block.states
                part.stacks |= {index: routed} if routed else {}
        parts[self.placement[HEAD]].weights += self._head
        return list(parts.values())

    def _largest_run(self) -> int:
        sizes = {
            (sent_bytes(self._pack.storage(weight.name)), weight.experts)
            for stacks in self._stacks.values()
            for weight in stacks.matrices
        }
        return max((each * len(runs_of(range(count), each)[0]) for each, count in sizes), default=0)

    def _work_bytes(self, part: DevicePlan) -> int:
        """Estimates them from the floats that a token keeps alive in its widest block."""
        model, widths = self._model, [0]
        for weight in part.weights:
            if weight == model.head:
                widths.append(weight.shape[0])
            elif weight.role != "vector":
                widths.append(4 * weight.experts * max(weight.shape[-2:]))
        for stacks in self._stacks.values():
            widths.append(model.top_k * (3 * model.hidden_size + 4 * stacks.gate.shape[1]))
        floats = self.options.batch_tokens * (8 * model.residual_width + max(widths))
        if any(isinstance(state, RowState) for state in part.states):
            floats += 2 * MOST_INDEX_SCORES
        return 4 * floats + _RESERVE_BYTES + int(_RESERVE_SHARE * part.free)

    def _capacity(self) -> Capacity:
        """The cache gets a quarter of what is left, or half of what all the experts would leave."""
        options = self.options
        states = (state for sublayer in self._model.sublayers for state in sublayer.block.states)
        slots = slot_count(states, options.max_running, options.draft_tokens)
        pages = pages_for(options.context) * options.max_running
        capacity = Capacity(pages, slots, options.batch_tokens, PAGE_TOKENS)
        for part in self.parts:
            wanting = part.stacks if options.experts is None else {}
            experts = sum(self._expert_bytes(i) * self._stacks[i].gate.experts for i in wanting)
            budget = max(part.left // 4, (part.left - experts) // 2)
            capacity = fitted(block_bytes(part.states, state_bytes), capacity, budget)
        least = pages_for(options.context) if options.whole_context else 1
        pages = pages_for(options.total_tokens or 0) or max(capacity.pages, least)
        return capacity._replace(pages=pages)

    def _place_experts(self, part: DevicePlan) -> None:
        """Ranks them by their share of a layer's tokens. Ties go round the layers."""
        ranked = []
        for layer in part.stacks:
            counts = self._counts.get(layer) or [1] * self._stacks[layer].gate.experts
            best = sorted(range(len(counts)), key=counts.__getitem__, reverse=True)
            total = max(1, sum(counts))
            ranked += [
                (-counts[expert] / total, rank, layer, expert)
                for rank, expert in enumerate(best[: self.options.experts])
            ]
        for *_, layer, expert in sorted(ranked):
            size = self._expert_bytes(layer)
            if self.options.experts is not None or size <= part.left:
                self.experts[layer].append(expert)
                part.uses["experts"] += size
