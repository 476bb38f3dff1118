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
    selects = 0  # How many tokens its indexer selects for each, if it has one.
    reuses_selection = False  # Whether it attends to the tokens that an earlier layer selected.

    @abstractmethod
    def __call__(self, ops: Ops[Value], x: Value) -> Value: ...

    def forward(
        self, ops: Ops[Value], x: Value, selection: Value | None
    ) -> tuple[Value, Value | None]:
        """Gives the output, and the selection for later blocks."""
        return self(ops, x), selection


class Norm(Block):
    """The RMS norm of each run of `length`, by default the model's width."""

    def __init__(
        self,
        config: Config,
        names: Names,
        name: str,
        stored: str,
        gguf: Sequence[str],
        length: int | None = None,
        eps: float | None = None,
    ) -> None:
        way = Stored(f"{stored}.weight", adjust=(lambda w: w + 1) if names.norms_less_one else None)
        shape = (length or config.size("hidden_size"),)
        self.weights = [
            names.weight(name, shape, "vector", way, gguf=[f"{g}.weight" for g in gguf])
        ]
        self.eps = eps or config.number("rms_norm_eps", 1e-6)

    def __call__(self, ops: Ops[Value], x: Value) -> Value:
        return ops.rms_norm(x, self.weights[0], self.eps)
