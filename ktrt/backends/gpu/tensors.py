"""What stays on the devices from step to step: weights, states and small constants."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from ktformats.reader import Pack
from ktrt.backends.gpu.batch import PAGE_TOKENS, page_rows
from ktrt.backends.gpu.matrix import Matrix, upload
from ktrt.ops import CacheKind, ConvolutionState, KvState, PoolState, RowState, State, Weight


def _unit(state: State) -> tuple[tuple[int, ...], torch.dtype]:
    """Gives the shape and type of one page, or of one slot."""
    if isinstance(state, KvState):
        return (PAGE_TOKENS, 2 * state.heads * state.head_dim), torch.float16
    if isinstance(state, RowState):
        return (page_rows(state.stride), state.width), torch.float16
    if isinstance(state, PoolState):
        return (PAGE_TOKENS, state.inputs * (1 + state.gated)), torch.float16
    if isinstance(state, ConvolutionState):
        return (1, state.kernel_size - 1, state.channels), torch.float32
    return (1, state.heads, state.key_dim, state.value_dim), torch.float32


def state_bytes(state: State) -> int:
    shape, dtype = _unit(state)
    return math.prod(shape) * dtype.itemsize


class DeviceTensors:
    def __init__(self) -> None:
        self.vectors: dict[str, Tensor] = {}
        self.matrices: dict[str, Matrix] = {}
        self.states: dict[str, Tensor] = {}
        self.blocks: dict[CacheKind, list[Tensor]] = {}  # The same states, as [blocks, bytes].
        self._constants: dict[Hashable, Tensor] = {}

    def add_weight(
        self, pack: Pack, weight: Weight, experts: Sequence[int], device: torch.device
    ) -> None:
        storage, parts = pack.storage(weight.name), pack.parts(weight.name)
        if len(weight.shape) == 1:
            self.vectors[weight.name] = torch.from_numpy(parts["values"].copy()).to(device)
        else:
            self.matrices[weight.name] = upload(storage, parts, experts, device)

    def add_state(self, state: State, count: int, device: torch.device) -> None:
        (rows, *rest), dtype = _unit(state)
        self.states[state.name] = torch.empty(count * rows, *rest, dtype=dtype, device=device)
        blocks = self.states[state.name].view(count, -1).view(torch.uint8)
        self.blocks.setdefault(state.kind, []).append(blocks)

    def constant(
        self, key: Hashable, device: torch.device, make: Callable[[], np.ndarray]
    ) -> Tensor:
        """It is sent once, by the first step that needs it."""
        if (key, device) not in self._constants:
            self._constants[key, device] = torch.from_numpy(make()).to(device)
        return self._constants[key, device]
