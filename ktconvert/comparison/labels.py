"""Finds each point of a plot a place for its label."""

import itertools
import math
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Spot = tuple[float, float]
Segment = tuple[Spot, Spot]

_GAPS = (8, 15, 26, 40, 58, 80, 110, 150, 200, 260, 330)
_DIRECTIONS = 16
_PASSES = 3
# Each cost is in pixels of distance from the point.
_COVERING_COST, _CROSSING_COST, _LEADER_COST = 10_000, 60, 25
ADJACENT = 12  # A label that is farther from its point needs a leader.


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: "Box") -> bool:
        across = self.left < other.right and other.left < self.right
        return across and self.top < other.bottom and other.top < self.bottom

    def holds(self, other: "Box") -> bool:
        across = self.left <= other.left and other.right <= self.right
        return across and self.top <= other.top and other.bottom <= self.bottom

    def nearest(self, spot: Spot) -> Spot:
        return min(max(spot[0], self.left), self.right), min(max(spot[1], self.top), self.bottom)

    def distance(self, spot: Spot) -> float:
        return math.dist(spot, self.nearest(spot))

    def is_crossed(self, segment: Segment) -> bool:
        (x, y), (far_x, far_y) = segment
        if not self.overlaps(Box(min(x, far_x), min(y, far_y), max(x, far_x), max(y, far_y))):
            return False
        corners = itertools.product((self.left, self.right), (self.top, self.bottom))
        return len({(far_x - x) * (b - y) > (far_y - y) * (a - x) for a, b in corners}) > 1


def text_width(text: str, size: float) -> float:
    """The viewer picks the font, so this errs on the side of a wide one, such as DejaVu Sans."""

    def ems(letter: str) -> float:
        if letter in "mwMW@%&+=<>#~^…" or unicodedata.east_asian_width(letter) in "WF":
            return 1.0
        if letter in "fijlrtI .,:;'()/-":
            return 0.4
        return 0.76 if letter.isupper() or not letter.isascii() else 0.64

    return size * sum(map(ems, text))


def place(
    spots: Sequence[Spot],
    sizes: Sequence[Spot],
    marks: Sequence[Box],
    lines: Sequence[Segment],
    area: Box,
) -> list[Box]:
    """Gives each spot a box of its size, which avoids the other boxes, the marks and the lines."""
    boxes: dict[int, Box] = {}

    def leader(index: int, box: Box) -> list[Segment]:
        spot = spots[index]
        return [(spot, box.nearest(spot))] if box.distance(spot) > ADJACENT else []

    def best(index: int) -> Box:
        taken = [*marks, *boxes.values()]
        drawn = [*lines, *(line for each in boxes.items() for line in leader(*each))]
        lowest, chosen = math.inf, area
        for box in _around(spots[index], *sizes[index]):
            if (cost := (distance := box.distance(spots[index]))) >= lowest:
                continue
            cost += _COVERING_COST * (sum(map(box.overlaps, taken)) + 10 * (not area.holds(box)))
            cost += _CROSSING_COST * sum(map(box.is_crossed, drawn))
            if own := leader(index, box):
                crossed = sum(other.is_crossed(own[0]) for other in boxes.values())
                cost += _LEADER_COST + _CROSSING_COST * crossed
            else:  # Without a leader, a label must be clearly nearest to its own point.
                others = (spot for at, spot in enumerate(spots) if at != index)
                cost += _CROSSING_COST * any(box.distance(spot) < distance + 6 for spot in others)
            if cost < lowest:
                lowest, chosen = cost, box
        return chosen

    # Later passes let the first labels make way for those that came after them.
    for index in [*range(len(spots))] * _PASSES:
        boxes.pop(index, None)
        boxes[index] = best(index)
    return [boxes[index] for index in range(len(spots))]


def _around(spot: Spot, width: float, height: float) -> Iterator[Box]:
    for gap, step in itertools.product(_GAPS, range(_DIRECTIONS)):
        angle = -2 * math.pi * step / _DIRECTIONS
        across, down = math.cos(angle), math.sin(angle)
        x = spot[0] + gap * across + width / 2 * max(-1, min(2 * across, 1))
        y = spot[1] + gap * down + height / 2 * max(-1, min(2 * down, 1))
        yield Box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
