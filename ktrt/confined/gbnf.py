"""llama.cpp's GBNF as Lark with exactly the same language.

llguidance's parser reads it, but its own conversion is not used. That makes a terminal of each rule
that it can, and the greedy lexer then loses replies: `root ::= a "a"` with `a ::= "a"+` never ends.
Here no two terminals can compete. A grammar without recursion is one terminal, which is quick, and
in any other each terminal is one character.
"""

import graphlib
import itertools
import re
from collections.abc import Iterator

from llguidance.gbnf_to_lark import (
    AlternativeNode,
    ASTNode,
    GbnfToLarkError,
    GrammarParser,
    LiteralNode,
    RegexNode,
    RepetitionNode,
    RuleRefNode,
    SequenceNode,
)

from ktrt.confined.gbnf_loops import with_loops
from ktrt.confined.lark_literal import literal

_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)"
_CHARACTER = re.compile(f"{_ESCAPE}|.", re.S)
_RANGE = re.compile(f"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.S)
_PIECE = re.compile(
    r"""(?P<quoted>"(?:\\.|[^"\\])*+"|\[(?:\\.|[^\]\\])*+\])"""
    r"|(?P<gap>(?:\s|#[^\r\n]*+)++)(?P<bar>\|)?"
    r"|(?P<stacked>[*+?]{2,})",
    re.S,
)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_SURROGATES = range(0xD800, 0xE000)
_LAST_CHARACTER = 0x10FFFF
_MAX_COUNT = 1_000_000


def gbnf_to_lark(source: str) -> str:
    """A fault in the grammar is a ValueError."""
    try:
        return _Writer(_reachable(with_loops(_reachable(_parse(source))))).lark()
    except RecursionError:
        raise ValueError("its parentheses nest too deeply. Write x{0,n} for a limit.") from None


def _parse(source: str) -> dict[str, ASTNode]:
    try:
        rules = GrammarParser().parse(_PIECE.sub(_respelt, source))
    except GbnfToLarkError as error:
        if re.match("!?<", error.pos.peek(2)):
            raise ValueError("tokens such as <think> are not supported. Quote the text.") from None
        raise ValueError(f"{error}.") from None
    except IndexError:
        raise ValueError("it ends with a lone backslash.") from None
    return {name: rule.alternatives for name, rule in rules.items()}


def _respelt(piece: re.Match[str]) -> str:
    r"""The parser garbles long escapes, and lacks `\-`, `x*?` and a bar that starts a line."""

    def escape(match: re.Match[str]) -> str:
        if match[0] != "\\-" and len(match[0]) <= len(r"\xff"):
            return match[0]
        code = min(_code(match[0]), _LAST_CHARACTER)
        return f"\\x{code:02x}" if code < 0x100 else chr(code)

    if piece["quoted"]:
        return re.sub(_ESCAPE, escape, piece[0])
    if signs := piece["stacked"]:
        return signs[0] if len(set(signs)) == 1 else "*"
    return (piece["bar"] or "") + piece["gap"]


def _code(character: str) -> int:
    if len(character) > 2:
        return int(character[2:], 16)
    return ord(_CONTROLS.get(character[1:], character[-1]))


def _references(node: ASTNode) -> Iterator[str]:
    if isinstance(node, RuleRefNode):
        yield node.name
    for child in node.children():
        yield from _references(child)


def _reachable(rules: dict[str, ASTNode]) -> dict[str, ASTNode]:
    found, wanted = {}, ["root"]
    while wanted:
        if (name := wanted.pop()) not in rules:
            raise ValueError(f"it has no rule named {name:.80}.")
        if name not in found:
            found[name] = rules[name]
            wanted += _references(rules[name])
    return found


class _Writer:
    """Names are numbers and characters are escaped, so none of the client's text is syntax."""

    def __init__(self, rules: dict[str, ASTNode]) -> None:
        self._rules, self._is_regular = rules, _is_regular(rules)
        self._prefix = "R" if self._is_regular else "r"
        self._names = {name: f"{self._prefix}{number}" for number, name in enumerate(rules)}
        self._groups: dict[str, str] = {}

    def lark(self) -> str:
        lines = [f"{self._names[name]}: {self._body(body)}" for name, body in self._rules.items()]
        lines += [f"{name}: {body}" for body, name in self._groups.items()]
        return "\n".join([f"start: {self._names['root']}", *lines])

    def _body(self, node: ASTNode) -> str:
        match node:
            case AlternativeNode(options):
                return " | ".join(map(self._body, options))
            case SequenceNode(items):
                return " ".join(map(self._item, _counted(items))) or '""'
            case RepetitionNode(inner, least, most):
                if most is not None and most < least:
                    raise ValueError(f"the counts in {{{least},{most}}} are in the wrong order.")
                if (most or least) > _MAX_COUNT:
                    raise ValueError(f"it has a count of more than {_MAX_COUNT:,}.")
                return f"{self._item(inner)}{{{least},{most or ''}}}" if most != 0 else '""'
            case LiteralNode(spelt):
                codes = [_code(character) for character in _CHARACTER.findall(spelt)]
                if any(code in _SURROGATES for code in codes):
                    raise ValueError(r"it has a surrogate. Write such a character as \U0001F600.")
                text = "".join(map(chr, codes))
                return " ".join(map(literal, [text] if self._is_regular else text)) or '""'
        return self._item(node)

    def _item(self, node: ASTNode) -> str:
        match node:
            case RuleRefNode(name):
                return self._names[name]
            case RegexNode(spelt):
                return "/(?s:.)/" if spelt == "." else _class(spelt[1:-1])
        # llguidance takes few levels of parentheses, so each group gets a name.
        body = self._body(node)
        return self._groups.setdefault(body, f"{self._prefix}_{len(self._groups)}")


def _counted(items: list[ASTNode]) -> Iterator[ASTNode]:
    """Older grammars write `x? x? x?` for `x{0,3}`, which is far slower to match."""
    for item, run in itertools.groupby(items):
        match item:
            case RepetitionNode(inner, 0, 1):
                yield RepetitionNode(inner, 0, len(list(run)))
            case _:
                yield from run


def _is_regular(rules: dict[str, ASTNode]) -> bool:
    graph = {name: set(_references(body)) for name, body in rules.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError:
        return False
    return True


def _class(spelt: str) -> str:
    negated, ranges = spelt.startswith("^"), ""
    for first, last in _RANGE.findall(spelt[negated:]):
        low, high = _code(first), _code(last or first)
        if high < low:
            raise ValueError(f"the range {chr(low)!a}-{chr(high)!a} is in the wrong order.")
        low = _SURROGATES.stop if low in _SURROGATES else low
        high = _SURROGATES.start - 1 if high in _SURROGATES else high
        if low <= high:
            ranges += f"\\x{{{low:x}}}-\\x{{{high:x}}}"
    if not ranges:
        raise ValueError("it has a class that lists no character.")
    return f"/[{'^' * negated}{ranges}]/"
