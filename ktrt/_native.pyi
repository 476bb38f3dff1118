from collections.abc import Sequence
from enum import Enum

import numpy as np

PAGE_TOKENS: int

def usable_kernels() -> list[str]: ...
def rotate_rows(x: np.ndarray, block: int) -> None: ...
def quantize_rows(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...
def round_int4(
    x: np.ndarray, feedback: np.ndarray | None, importance: np.ndarray | None, /
) -> tuple[np.ndarray, np.ndarray, np.ndarray]: ...
def round_groups(
    x: np.ndarray,
    feedback: np.ndarray | None,
    importance: np.ndarray | None,
    lowest: int,
    highest: int,
    group: int,
    half_scales: bool,
    peak_codes: Sequence[float],
    /,
) -> tuple[np.ndarray, np.ndarray]: ...

class Encoding(Enum):
    int8 = 0
    int4 = 1
    int4_exact = 2
    bf16 = 3
    f32 = 4
    f16 = 5
    byte = 6

class Offset(Enum):
    centre = 0
    zero = 1
    minimum = 2
    two_level = 3

class Grouping:
    def __init__(self, inputs: int, scale: Encoding, offset: Offset, /) -> None: ...

class Matrix:
    def __init__(
        self,
        encoding: Encoding,
        experts: int,
        outputs: int,
        inputs: int,
        rotation: int,
        codes: np.ndarray,
        scales: np.ndarray | None,
        subscales: np.ndarray | None,
        order: np.ndarray | None,
        grouping: Grouping | None,
        /,
    ) -> None: ...

class MappingGuard:
    """Turns a whole mapping into zeros, in place of a SIGBUS in it."""

    def __init__(self, mapping: np.ndarray, /) -> None: ...
    @property
    def faulted(self) -> bool: ...

class Tensor:
    def __init__(self, capacity: int, width: int, outputs_only: bool, /) -> None: ...
    def array(self) -> np.ndarray: ...

class KvCache:
    def __init__(self, pages: int, heads: int, head_dim: int, encoding: Encoding, /) -> None: ...
    @staticmethod
    def page_bytes(heads: int, head_dim: int, encoding: Encoding, /) -> int: ...

class RowCache:
    def __init__(self, pages: int, width: int, encoding: Encoding, /) -> None: ...
    @staticmethod
    def page_bytes(width: int, encoding: Encoding, /) -> int: ...

class SlotStates:
    def __init__(self, slots: int, floats: int, /) -> None: ...
    def copy(self, source: int, target: int, /) -> None: ...

def delta_state_floats(heads: int, key_dim: int, value_dim: int, /) -> int: ...

class Machine:
    def __init__(self, kernels: str, nodes_and_cpus: Sequence[tuple[int, int]], /) -> None: ...
    def sample(
        self,
        logits: np.ndarray,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        uniform: float,
        /,
    ) -> int: ...
    def read_rate(self, regions: Sequence[np.ndarray], streams: int, prefetch: int, /) -> float: ...
    def int8_peak(self) -> float: ...
    def place(
        self, matrix: Matrix, system_nodes: Sequence[int], move: bool, /
    ) -> dict[tuple[int, int], int]: ...

class Program:
    def __init__(self, machine: Machine, capacity: int, /) -> None: ...
    def run(self, tokens: Sequence[int], spans: Sequence[tuple[object, ...]], /) -> None:
        """A span is start, length, outputs, pages, slot, and its drafts' slots."""
    def take_profile(self, keep_timing: bool, /) -> dict[str, float]: ...
    def embed(self, table: Matrix, scale: float, out: Tensor, /) -> None: ...
    def rms_norm(self, x: Tensor, weight: np.ndarray, eps: float, out: Tensor, /) -> None: ...
    def add_bias(self, x: Tensor, bias: np.ndarray, out: Tensor, /) -> None: ...
    def combine(self, x: Tensor, a: float, y: Tensor, b: float, out: Tensor, /) -> None: ...
    def rope_angles(
        self,
        frequencies: Sequence[float],
        scale: float,
        axes: Sequence[int],
        coordinates: Tensor | None,
        out: Tensor,
        /,
    ) -> None: ...
    def rope(self, x: Tensor, angles: Tensor, head_dim: int, out: Tensor, /) -> None: ...
    def keep_outputs(self, x: Tensor, out: Tensor, /) -> None: ...
    def top_k(self, scores: Tensor, groups: int, kept_groups: int, chosen: Tensor, /) -> None: ...
    def weigh_chosen(
        self,
        values: Tensor,
        chosen: Tensor,
        softmax: bool,
        normalize: bool,
        scale: float,
        weights: Tensor,
        /,
    ) -> None: ...
    def watch(self, x: Tensor, place: str, number: int, faults: Tensor, /) -> None: ...
    def centre(self, x: Tensor, out: Tensor, /) -> None: ...
    def sigmoid(self, x: Tensor, out: Tensor, /) -> None: ...
    def gelu(self, x: Tensor, out: Tensor, /) -> None: ...
    def join(self, x: Tensor, y: Tensor, out: Tensor, /) -> None: ...
    def times(self, x: Tensor, y: Tensor, out: Tensor, /) -> None: ...
    def linear_by_head(self, x: Tensor, matrix: Matrix, out: Tensor, /) -> None: ...
    def latent_attention(
        self,
        query: Tensor,
        q_rope: Tensor,
        latent: Tensor,
        k_rope: Tensor,
        selected: Tensor | None,
        cache: RowCache,
        scale: float,
        out: Tensor,
        /,
    ) -> None: ...
    def select_tokens(
        self,
        query: Tensor,
        key: Tensor,
        weights: Tensor,
        cache: RowCache,
        selected: Tensor,
        first_scores: Tensor | None,
        /,
    ) -> None: ...
    def convolve(
        self, x: Tensor, kernel: np.ndarray, states: SlotStates, out: Tensor, /
    ) -> None: ...
    def delta_rule(
        self,
        mixed: Tensor,
        decays: Tensor,
        beta: Tensor,
        decay_rates: np.ndarray,
        bias: np.ndarray,
        key_dim: int,
        states: SlotStates,
        out: Tensor,
        /,
    ) -> None: ...
    def linear(
        self, name: str, x: Tensor, matrices: Sequence[Matrix], outs: Sequence[Tensor], /
    ) -> None: ...
    def experts(
        self,
        x: Tensor,
        chosen: Tensor | None,
        weights: Tensor | None,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        out: Tensor,
        /,
    ) -> None: ...
    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: KvCache,
        scale: float,
        causal: bool,
        out: Tensor,
        /,
    ) -> None: ...
