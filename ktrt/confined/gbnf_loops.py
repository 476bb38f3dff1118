"""Turns a GBNF grammar's tail recursion into loops: `a ::= x a | y` is `x* y`.

An Earley parser spends more on each character of such a recursion than on the last. Many grammars
have no other recursion, and so become regular.
"""

import contextlib
import graphlib
from collections import defaultdict
from collections.abc import Collection, Mapping

from llguidance.gbnf_to_lark import (
    AlternativeNode,
    ASTNode,
    RepetitionNode,
    RuleRefNode,
    SequenceNode,
)

# A rule's alternatives by the rule that they end with, less that end. None has the others.
_Ends = dict[str | None, list[ASTNode]]


def with_loops(rules: dict[str, ASTNode]) -> dict[str, ASTNode]:
    """Solves the rules as linear equations, by Arden's rule and substitution."""
    rules = dict(rules)
    cyclic = _near_cycles(
        {name: _ends(body, rules).keys() - {None} for name, body in rules.items()}
    )
    unsolved = {name: _ends(body, cyclic) for name, body in rules.items() if name in cyclic}

    def named(options: list[ASTNode]) -> ASTNode:
        """Copies would make the grammar grow exponentially. No client's name has a space."""
        rules[name := f"part {len(rules)}"] = AlternativeNode(options)
        return RuleRefNode(name)

    while unsolved:
        name, ends = unsolved.popitem()
        if ends.keys() == {name}:  # It never ends, and so is no loop with an exit.
            continue
        loop = [RepetitionNode(named(ends.pop(name)), 0, None)] if name in ends else []
        starts = {end: named([SequenceNode([*loop, named(ends[end])])]) for end in ends}
        rules[name] = AlternativeNode(
            [
                SequenceNode([start, RuleRefNode(end)]) if end else start
                for end, start in starts.items()
            ]
        )
        for other in unsolved.values():
            if name in other:
                before = named(other.pop(name))
                for end, start in starts.items():
                    other[end].append(SequenceNode([before, start]))
    return rules


def _ends(node: ASTNode, names: Collection[str]) -> _Ends:
    ends: _Ends = defaultdict(list)
    match node:
        case RuleRefNode(name) if name in names:
            ends[name].append(SequenceNode([]))
        case AlternativeNode(options):
            for option in options:
                for end, starts in _ends(option, names).items():
                    ends[end] += starts
        case RepetitionNode(inner, 0, 1):
            ends = _ends(inner, names)
            ends[None].append(SequenceNode([]))
        case SequenceNode([*first, last]):
            for end, starts in _ends(last, names).items():
                ends[end].append(SequenceNode([*first, AlternativeNode(starts)]))
    return ends if ends.keys() - {None} else defaultdict(list, {None: [node]})


def _near_cycles(graph: Mapping[str, Collection[str | None]]) -> set[str]:
    """The nodes that are on a cycle, or between two."""
    forward = graphlib.TopologicalSorter[str | None](graph)
    backward = graphlib.TopologicalSorter[str | None]()
    for node, targets in graph.items():
        for target in targets:
            backward.add(target, node)
    left = set(graph)
    for sorter in (forward, backward):
        with contextlib.suppress(graphlib.CycleError):  # It still gives the nodes before a cycle.
            sorter.prepare()
        while ready := sorter.get_ready():
            left.difference_update(ready)
            sorter.done(*ready)
    return left
