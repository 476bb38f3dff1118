"""Spends a budget of bytes where it lowers the KL divergence most: a multiple-choice knapsack."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

# A pack may be so much less accurate than the best of its size, if a token then reads fewer bytes.
TOLERANCE = 1.03
# The prices to try for the bytes that a token reads. At 1 they cost as much as the whole pack.
_READ_PRICES = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)


class Option(NamedTuple):
    """One way to store one tensor."""

    nbytes: int
    read_bytes: float  # For one token.
    divergence: float


def allocate(tensors: Sequence[Sequence[Option]], budget: int) -> list[int]:
    """Picks an option for each tensor. If none fit, those are the smallest."""
    smallest = [min(options) for options in tensors]
    unit = sum(each.nbytes for each in smallest) / max(1, sum(each.read_bytes for each in smallest))
    plans = [_greedy(tensors, budget, price * unit) for price in _READ_PRICES]

    def total(plan: list[int], field: str) -> float:
        return sum(getattr(options[at], field) for options, at in zip(tensors, plan, strict=True))

    limit = TOLERANCE * min(total(plan, "divergence") for plan in plans)
    close = (plan for plan in plans if total(plan, "divergence") <= limit)
    return min(close, key=lambda plan: (total(plan, "read_bytes"), total(plan, "divergence")))


def _greedy(tensors: Sequence[Sequence[Option]], budget: int, read_price: float) -> list[int]:
    """Takes the upgrade that gains most for its cost, until none fits."""
    plan = [options.index(min(options)) for options in tensors]
    left = budget - sum(options[at].nbytes for options, at in zip(tensors, plan, strict=True))
    upgrades: list[tuple[float, int, int, int]] = []

    def offer(tensor: int) -> None:
        now = tensors[tensor][plan[tensor]]
        for index, other in enumerate(tensors[tensor]):
            if (gain := now.divergence - other.divergence) > 0:
                cost = other.nbytes - now.nbytes + read_price * (other.read_bytes - now.read_bytes)
                heapq.heappush(upgrades, (cost / gain, tensor, plan[tensor], index))

    for tensor in range(len(tensors)):
        offer(tensor)
    while upgrades:
        _, tensor, before, after = heapq.heappop(upgrades)
        growth = tensors[tensor][after].nbytes - tensors[tensor][before].nbytes
        if plan[tensor] == before and growth <= left:
            plan[tensor], left = after, left - growth
            offer(tensor)
    return plan
