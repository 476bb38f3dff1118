"""Naming weights, and saying where in a checkpoint's tensors they lie."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ktrt.ops import Pick, Role, Stored, Weight

MTP_PREFIX = "mtp."  # In the pack.


@dataclass(frozen=True)
class Names:
    """A prefix in the pack, those that it has in safetensors checkpoints, and its own in a GGUF."""

    pack: str
    checkpoint: tuple[str, ...]
    gguf: str
    norms_less_one: bool = False  # Whether safetensors hold each norm's gain less one.

    def within(self, pack: str, *checkpoint: str) -> "Names":
        prefixes = tuple(f"{outer}{inner}." for outer in self.checkpoint for inner in checkpoint)
        return replace(self, pack=f"{self.pack}{pack}.", checkpoint=prefixes)

    def weight(
        self,
        name: str,
        shape: tuple[int, ...],
        role: Role,
        *stored: str | Stored,
        gguf: Iterable[str | Stored] = (),
    ) -> Weight:
        ways = _prefixed(self.checkpoint, stored), _prefixed((self.gguf,), gguf)
        return Weight(self.pack + name, shape, role, *ways)

    def plain(
        self, name: str, shape: tuple[int, ...], role: Role, gguf: str, *stored: str
    ) -> Weight:
        """Names a weight that all formats hold as it is, under names that end in `.weight`."""
        ways = (f"{each}.weight" for each in stored)
        return self.weight(name, shape, role, *ways, gguf=[f"{gguf}.weight"])


def fused(name: str, shape: tuple[int, ...], part: int, of: int) -> Stored:
    """Picks number `part` of several matrices of one shape, which are stacked by outputs."""
    *stack, outputs, inputs = shape
    own = slice(part * outputs, (part + 1) * outputs)
    return Stored(name, (*stack, of * outputs, inputs), lambda rows: rows[..., own])


def interleaved(head_dim: int) -> Pick:
    """Reads heads that keep each RoPE pair side by side. Ours keep it half a head apart."""
    return lambda rows: rows.reshape(-1, head_dim // 2, 2).swapaxes(1, 2)


def run_of(first: int, count: int) -> Pick:
    return lambda rows: rows[first : first + count]


def each_head(heads: int, first: int, count: int) -> Pick:
    """Picks the same run of each head's rows."""
    return lambda rows: rows.reshape(heads, -1)[:, first : first + count]


def chain(first: Pick, then: Pick | None) -> Pick:
    return lambda rows: then(first(rows)) if then else first(rows)


def _prefixed(prefixes: tuple[str, ...], ways: Iterable[str | Stored]) -> tuple[Stored, ...]:
    described = [Stored(way) if isinstance(way, str) else way for way in ways]
    return tuple(replace(way, name=prefix + way.name) for prefix in prefixes for way in described)
