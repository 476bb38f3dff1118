"""A model, loaded as its plan says."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ktformats.reader import Pack
from ktrt.backends.gpu.interface import Kernels
from ktrt.backends.gpu.tensors import DeviceTensors
from ktrt.backends.hybrid.host import Host
from ktrt.backends.hybrid.plan import HOST, DevicePlan, Network, Plan
from ktrt.backends.hybrid.streaming import Streamer
from ktrt.backends.native.device import Device
from ktrt.console import progress
from ktrt.kv_cache.kinds import block_count
from ktrt.ops import Gated


@dataclass(frozen=True)
class Split:
    """One layer's experts."""

    held: list[int]
    others: list[int]
    slots: Tensor  # Each expert's place among `held`, or -1.
    ranks: Tensor  # And among `others`.


class Placed:
    """It serves steps of up to `capacity` tokens."""

    def __init__(
        self, cpu: Device, pack: Pack, model: Network, plan: Plan, kernels: Kernels, capacity: int
    ) -> None:
        self.kernels, self._capacity = kernels, capacity
        self.decode_rows = 1 + plan.options.draft_tokens  # The most, for each sequence.
        self.tensors, self.host = DeviceTensors(), Host(cpu, pack, model, capacity)
        self.placement = plan.placement
        self.selection_readers = {s.name for s in model.sublayers if s.block.reuses_selection}
        for sublayer in model.sublayers:
            if plan.placement[sublayer.name] == HOST:
                self.host.add_sublayer(sublayer, plan.capacity.pages, plan.capacity.slots)
        self.splits: dict[str, Split] = {}  # By the gate's name.
        self.streamers: dict[torch.device, Streamer] = {}
        self.sent = {part.device: torch.Event(part.device) for part in plan.parts}
        self._landings: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        with progress("Loading the GPU", sum(len(part.layers) for part in plan.parts)) as advance:
            for part in plan.parts:
                for weight in part.weights:
                    self.tensors.add_weight(pack, weight, range(weight.experts), part.device)
                on_host = False
                for index in part.layers:
                    if stacks := part.stacks.get(index):
                        on_host |= self._add_experts(pack, stacks, plan.experts[index], part)
                    advance(1)
                torch.accelerator.empty_cache()  # Of repacking.
                if on_host and plan.run_bytes:
                    streamer = Streamer(pack, part.device, plan.run_bytes, cpu.threads)
                    self.streamers[part.device] = streamer
                for state in part.states:
                    count = block_count(state.kind, plan.capacity)
                    self.tensors.add_state(state, count + 1, part.device)

    def landing(self, x: Tensor, device: torch.device) -> Tensor:
        """Gives the buffer in which a hidden state, or a selection, arrives on a device.

        It is made, or replaced by a wider one, by an eager step, and so never within a graph.
        """
        key, size = (device, x.dtype), self._capacity * x.shape[1]
        if key not in self._landings or len(self._landings[key]) < size:
            self._landings[key] = torch.empty(size, dtype=x.dtype, device=device)
        return self._landings[key][: x.numel()].view(x.shape)

    def _add_experts(self, pack: Pack, stacks: Gated, held: list[int], part: DevicePlan) -> bool:
        """Returns whether any stay on the host."""
        others = sorted(set(range(stacks.gate.experts)) - set(held))
        places = np.full((2, stacks.gate.experts), -1, np.int64)
        places[0, held], places[1, others] = range(len(held)), range(len(others))
        self.splits[stacks.gate.name] = Split(
            held, others, *torch.from_numpy(places).to(part.device)
        )
        for weight in stacks.matrices if held else ():
            self.tensors.add_weight(pack, weight, held, part.device)
        if others:
            self.host.add_experts(stacks)
        return bool(others)
