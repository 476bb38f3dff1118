"""What every block is, and the norm that most of them use."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ktrt.models.config import Config
from ktrt.models.names import Names
from ktrt.ops import Gated, Ops, Rope, Router, State, Stored, Value, Weight


class Block(ABC):
    weights: list[Weight]
    states: Sequence[State] = ()  # What it keeps of earlier tokens.
    rope: Rope | None = None
    router: Router | None = None
    routed: Gated | None = None  # Its routed experts, of which a layer has one set at most.
    streams = 1  # In its output.
    on_host = False  # Whether it must run on the CPU.
    selects = 0  # How many numbers its indexer gives for each token, if it has one.
    reuses_selection = False  # Whether it attends to the tokens that an earlier layer selected.

    @abstractmethod
    def __call__(self, ops: Ops[Value], x: Value) -> Value: ...

    def forward(
        self, ops: Ops[Value], x: Value, selection: Value | None
    ) -> tuple[Value, Value | None]:
        """Gives the output, and the selection for later blocks."""
        return self(ops, x), selection


class Norm(Block):
    """The RMS norm of each run of `length`, by default the model's width. So many `runs` in a row
    have gains of their own."""

    def __init__(
        self,
        config: Config,
        names: Names,
        name: str,
        stored: str | Sequence[str],
        gguf: Sequence[str],
        length: int | None = None,
        eps: float | None = None,
        runs: int = 1,
    ) -> None:
        adjust = (lambda gains: gains + 1) if names.norms_less_one else None
        spellings = [stored] if isinstance(stored, str) else stored
        ways = (Stored(f"{each}.weight", adjust=adjust) for each in spellings)
        self.length = length or config.size("hidden_size")
        in_gguf = [f"{each}.weight" for each in gguf]
        self.weights = [names.weight(name, (runs * self.length,), "vector", *ways, gguf=in_gguf)]
        self.eps = eps or config.number("rms_norm_eps", 1e-6)

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        return ops.rms_norm(x, self.weights[0], self.eps, self.length)


class Chain(Block):
    """Some blocks without states, one after another."""

    def __init__(self, *blocks: Block) -> None:
        self._blocks, self.weights = blocks, [w for block in blocks for w in block.weights]

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        for block in self._blocks:
            x = block(ops, x)
        return x
