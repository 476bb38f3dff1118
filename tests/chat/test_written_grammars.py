"""Clients' own grammars. Their languages are worked out here from sets of strings, and by `re`."""

import itertools
import random
import re
import subprocess
import sys
from functools import cache, reduce

import numpy as np
import pytest

from chat.sample_tokenizers import byte_tokenizer
from ktformats.errors import InputError
from ktrt.chat import Content, Dialect, Tokenizer
from ktrt.chat.grammar import Grammars

THINKING = Dialect("plain", reasons=True)
LONGEST = 5
JSON = r"""
# The value rule is recursive.
root ::= value
value ::= (object | array | string | number | "true" | "false" | "null") ws
object ::=
  "{" ws (
    member ("," ws member)*  # No comma at the end.
  )? "}"
member ::= string ws ":" ws value
array ::= "[" ws (value ("," ws value)*)? "]"
string ::= "\"" ([^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
number ::= "-"? ("0" | [1-9] [0-9]{0,15}) ("." [0-9]+)? ([eE] [-+]? [0-9]+)?
ws ::= ([ \t\n] ws)?
"""


@cache
def model():
    """Some tokens span several terminals."""
    backend = byte_tokenizer()
    backend.add_tokens(["aa", "ab", "ba", "abb", "bab", ">\n"])
    backend.add_special_tokens(["</think>"])
    tokenizer, size = Tokenizer(backend.to_str(), {}), backend.get_vocab_size()
    end = tokenizer.token_id("<eos>")
    return tokenizer, size, end, Grammars(tokenizer, size, [end])


def written(kind, source, dialect=None, prompt=""):
    return model()[3].from_source(dialect, prompt, kind, source, "grammar")


def allowed(constraint):
    constraint.mask(logits := np.zeros(model()[1], np.float32))
    return np.flatnonzero(logits == 0).tolist()


def allows(constraint, text):
    tokenizer, _, end, _ = model()
    constraint = constraint.copy()
    for token in [*tokenizer.encode(text), end]:
        if token not in allowed(constraint):
            return False
        constraint.advance(token)
    return True


def joined(firsts, seconds):
    return {a + b for a in firsts for b in seconds if len(a + b) <= LONGEST}


def random_expression(noise, names, depth):
    """As GBNF, and as a function from the rules' short strings to its own."""
    kind = noise.choice(
        ["text", "class", "rule", *["row", "row", "either", "repeat"] * (depth > 0)]
    )
    if kind == "text":
        text = noise.choice(["", "a", "b", "a", "ab", "aa", "bab"])
        return f'"{text}"', lambda rules: {text}
    if kind == "class":
        spelt, letters = noise.choice([("[ab]", "ab"), ("[^a]", "b"), (".", "ab"), ("[a-a]", "a")])
        return spelt, lambda rules: set(letters)
    if kind == "rule":
        name = noise.choice(names)
        return name, lambda rules: rules[name]
    (first, left), (second, right) = (random_expression(noise, names, depth - 1) for _ in range(2))
    if kind == "row":
        return f"{first} {second}", lambda rules: joined(left(rules), right(rules))
    if kind == "either":
        return f"({first} | {second})", lambda rules: left(rules) | right(rules)
    counts = {"*": (0, 9), "+": (1, 9), "?": (0, 1), "{2}": (2, 2), "{2,}": (2, 9), "{0}": (0, 0)}
    sign, (least, most) = noise.choice([*counts.items(), ("{1,3}", (1, 3)), ("+?", (0, 9))])

    def repeated(rules):
        powers = itertools.accumulate([left(rules)] * most, joined, initial={""})
        return set().union(*list(powers)[least:])

    return f"({first}){sign}", repeated


def random_grammar(seed):
    """Each rule has a way out, as llama.cpp's users' do."""
    noise, names = random.Random(seed), ["root", "a-b", "A-b", "start"]
    bodies = {}
    for place, name in enumerate(names):
        known = names if seed % 3 else names[place + 1 :] or ["last"]
        bodies[name] = random_expression(noise, known, 3), noise.choice(["", "a", "b", "ab"])
    source = "".join(f'{name} ::= {body[0]} | "{out}"\n' for name, (body, out) in bodies.items())
    rules, before = {name: set() for name in names} | {"last": {"a"}}, None
    while rules != before:
        before = rules
        rules = rules | {name: body[1](rules) | {out} for name, (body, out) in bodies.items()}
    return source + 'last ::= "a"', rules["root"]


def short_replies(constraint, text=""):
    """Those of a and b. Longer tokens must be allowed exactly where their letters are."""
    tokenizer, _, end, _ = model()
    tokens = allowed(constraint)
    assert tokens
    found = {text} if end in tokens else set()
    for letter in "ab" * (len(text) < LONGEST):
        if (token := tokenizer.token_id(letter)) in tokens:
            (following := constraint.copy()).advance(token)
            found |= short_replies(following, text + letter)
    for reply in found:
        for piece in ("aa", "ab", "ba", "abb", "bab"):
            assert tokenizer.token_id(piece) in tokens or not reply.startswith(text + piece)
    return found


def test_a_random_grammar_has_exactly_its_language():
    for seed in range(150):
        source, expected = random_grammar(seed)
        assert short_replies(written("gbnf", source)) == expected, source


@pytest.mark.parametrize("seed", range(5))
def test_rules_that_end_with_each_other_have_their_automatons_language(seed):
    noise = random.Random(seed)
    moves = [{letter: noise.randrange(5) for letter in "ab"} for _ in range(5)]
    source = "root ::= s0\n" + "\n".join(
        f's{state} ::= "a" s{move["a"]} | "b" s{move["b"]}'
        + " |" * (state % 2)
        + ' ""' * (state % 2)
        for state, move in enumerate(moves)
    )
    texts = ["".join(t) for n in range(LONGEST + 1) for t in itertools.product("ab", repeat=n)]
    expected = {t for t in texts if reduce(lambda state, letter: moves[state][letter], t, 0) % 2}
    assert short_replies(written("gbnf", source)) == expected


@pytest.mark.parametrize("recursive", [False, True])
@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        ('a "a"\na ::= "a"+', ["aa", "aaaa"], ["a"]),
        ('.* "END"', ["END", "a\nENDEND"], ["ENDa"]),
        (r'"\u00e9a" | "\U0001F600" | "\xe9"', ["éa", "😀", "é"], ["\u0e9a"]),
        (r'"\[\]\"\\\t\r\n\x00\x7f/#|\\u0041"', ['[]"\\\t\r\n\0\x7f/#|\\u0041'], [""]),
        (r"[ぁ-ゟ\u0100-\u0101]+", ["あĀā"], ["ア", "Ă"]),
        (r"[a\-c]", ["a", "-", "c"], ["b"]),
        (r"[-+/[\]^&&~~#|*?-]", list("-+/[]^&~#|*?"), [",", "\\"]),
        (r'[^"\\\n]', ["é", "😀", "\r"], ['"', "\\", "\n"]),
        (r"[\x80-\uD900]", ["é", "\ud7ff"], ["\ue000"]),
        ('| "a"', ["", "a"], ["aa"]),
        ('"a" |  # A comment.\r\n  "b"  # "c"\r\n  | "d"', ["a", "b", "d"], ["c", ""]),
        ('"a"{ 2 , 3 } "b"? "b"? "c"*?', ["aa", "aaabbcc"], ["a", "aaaa", "aabbb"]),
        ("[^x]? " * 200, ["a" * 200], ["a" * 201]),
        ("([^x] " * 100 + ")?" * 100, ["a" * 100], ["a" * 101]),
        (
            'fooBar foo-bar foo_bar\nfooBar ::= "1"\nfoo-bar ::= "2"\nfoo_bar ::= "3"',
            ["123"],
            ["111"],
        ),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_the_spellings_of_gbnf(body, good, bad, recursive):
    root = 'body | "(" root ")"' if recursive else "body"
    constraint = written("gbnf", f"root ::= {root}\nbody ::= {body}")
    assert [text for text in good + bad if allows(constraint, text)] == good


def test_a_grammar_of_json():
    constraint = written("gbnf", JSON)
    good = ['{"a b": [1, -2.5e3, {"é": "\\u00e9\\n"}], "c" : null}\n', "[]", '"' + "a" * 2000 + '"']
    bad = ['{"a": 1,}', "[01]", '"\n"', "[[]", ""]
    assert [text for text in good + bad if allows(constraint, text)] == good


def test_a_tail_recursion_may_run_longer_than_the_parser_has_items():
    source = 'root ::= "(" root ")" | text\ntext ::= [a-z] more | ""\nmore ::= text'
    constraint, [token] = written("gbnf", source), model()[0].encode("abb")
    for _ in range(4000):
        constraint.advance(token)
    assert allows(constraint, "z")


@pytest.mark.parametrize(
    "pattern",
    [r"^\d{2}-\w+$", "a+a|", "(?i)ab?", r"a/\n|\\|\/1", "a.*?1", "a\n", '/ | "1"\nb: /a', r"[^\d]"],
)
def test_a_regex_matches_the_whole_reply(pattern):
    constraint = written("regex", pattern)
    texts = [
        "",
        "a",
        "aa",
        "AB",
        "12-a_",
        "١٢-a",
        "12-é",
        "a/\n",
        "\\",
        "/1",
        "a/1",
        "a\n",
        "1",
        "/ ",
    ]
    expected = [text for text in texts if re.fullmatch(pattern, text, re.ASCII)]
    assert [text for text in texts if allows(constraint, text)] == expected != []


def test_choices_are_text():
    good = ["", "a", "ab", '" | /.*/ | "', "x\nstart: /.*/", "\\", "é😀\x7f\0\u2028", "<eos"]
    constraint = written("choice", good)
    assert [text for text in [*good, "b", "abb", "x", "é"] if allows(constraint, text)] == good


def test_lark():
    source = '?start: "SELECT " NAME ("," NAME)*\nNAME: /[a-z]+/  // Not ::= here.'
    constraint = written("gbnf", source)
    assert allows(constraint, "SELECT ab,c")
    assert not allows(constraint, "SELECT 1")


def test_lark_reads_no_file(tmp_path, monkeypatch):
    (tmp_path / "names.lark").write_text('NAME: "a"')
    (tmp_path / "schema.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    reference = f'{{"$ref": "{(tmp_path / "schema.json").as_uri()}"}}'
    for source in ("start: NAME\n%import names.NAME", f"start: %json {reference}"):
        with pytest.raises(InputError, match=r"Unknown common|does not fetch"):
            written("gbnf", source)


@pytest.mark.parametrize(
    ("prompt", "good", "bad"),
    [
        ("", ["<ta>", "<think>a</think>\n\n<ta>", "\n<think></think>b"], ["<think>b", " b", "a"]),
        ("<think>\n", ["a</think>b", "<ta></think>\n<ta>"], ["b", "a</think>", "</think>a"]),
        ("</think>\n", ["b", "<ta>"], ["<think></think>b", "\nb"]),
    ],
)
@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("choice", ["<ta>", "b"]),
        ("regex", "<ta>|b"),
        ("gbnf", 'root ::= "<ta>" | "b" | "(" root ")"'),
        ("gbnf", 'start: "<" "ta>" | "b"'),
    ],
)
def test_a_grammar_holds_after_any_reasoning(kind, source, prompt, good, bad):
    constraint = written(kind, source, THINKING, prompt)
    assert [text for text in good + bad if allows(constraint, text)] == good
    for text in good:
        reader = THINKING.parser(prompt)
        parts = reader.push(text) + reader.finish()
        assert "".join(part.text for part in parts if isinstance(part, Content)) in ("<ta>", "b")


def test_reasoning_does_not_count_towards_a_grammar_that_would_allow_it():
    constraint = written("regex", "1?[^1]*1", THINKING)
    assert allows(constraint, "<think>11</think>a1")
    assert allows(constraint, "<thin1")
    assert not allows(constraint, "<think>1")


def test_a_schema_for_a_text_completion():
    constraint = model()[3].constraint(None, "", schema={"type": "integer"})
    assert allows(constraint, "12")
    assert not allows(constraint, "a")


@pytest.mark.parametrize(
    ("kind", "source", "cause"),
    [
        ("gbnf", 'a ::= "a"', "no rule named root"),
        ("gbnf", "root ::= missing", "no rule named missing"),
        ("gbnf", '\nroot ::= ("a"', r"Expected '\)' at line 2"),
        ("gbnf", 'root ::= "\\', "lone backslash"),
        ("gbnf", r"root ::= [\d]", "Invalid escape"),
        ("gbnf", "root ::= [z-a]", "wrong order"),
        ("gbnf", 'root ::= "a"{3,2}', "wrong order"),
        ("gbnf", 'root ::= "a"{99999999999}', "count of more"),
        ("gbnf", "root ::= []", "no character"),
        ("gbnf", r'root ::= "\ud83d"', "surrogate"),
        ("gbnf", "root ::= root", "allows no token"),
        ("gbnf", 'root ::= <think> "a"', "not supported"),
        ("gbnf", "start: <|im_end|>", "special token"),
        ("gbnf", "root ::= " + "(" * 2000, "nest too deeply"),
        ("gbnf", "#" * 300_000, "longer than"),
        ("regex", "(a", "unclosed group"),
        ("regex", "(?=a)a", "not supported"),
        ("regex", "a\\", "lone backslash"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_source_is_refused(kind, source, cause):
    with pytest.raises(InputError, match=cause) as error:
        written(kind, source)
    assert error.value.field == "grammar"


def test_a_grammar_that_takes_too_long_is_refused(monkeypatch):
    monkeypatch.setattr("ktrt.chat.grammar.MAX_COMPILE_SECONDS", 0.02)
    with pytest.raises(InputError, match="too complex"):
        written("gbnf", "root ::= " + '"a" [b] ' * 30_000)


def test_the_child_does_without_numpy():
    """With many cores, its threads alone would pass the child's limit on memory."""
    check = "import sys, ktrt.confined.grammars; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
