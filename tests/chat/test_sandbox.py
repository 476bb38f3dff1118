"""A template's limits, whichever operation would break them."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

import llama_cpp
from chat.real_templates import DECLARED, QUESTION, SPECIAL
from ktformats.errors import InputError
from ktrt.cancellation import Cancelled, run_cancellable
from ktrt.chat import sandbox
from ktrt.chat.sandbox import SandboxedTemplate
from ktrt.confined import pool
from ktrt.confined.pool import ConfinedError, LimitError

ENDLESS = "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}"
# Few objects, which are 2^60 when they are walked.
SHARED = (
    "{% set n = namespace(a=(), b=()) %}{% for i in range(60) %}"
    "{% set n.a = (n.a, n.a) %}{% set n.b = (n.b, n.b) %}{% endfor %}"
)


def render(source, **variables):
    return SandboxedTemplate(source).render(variables)


@pytest.mark.parametrize(
    "expression",
    [
        "'a' | center(10**9)",
        "'a'.ljust(10**9)",
        "'a\nb' | indent(10**9)",
        "'%1000000000s' % 'a'",
        "'{:>1000000000}'.format('a')",
        "[0] * 10**9",
        "('a' * 10**5).replace('a', 'a' * 10**5)",
        "range(99999) | join('a' * 10**5)",
        "[0] | batch(10**9, 0) | list",
        "[0] | tojson(indent=10**9)",
    ],
)
def test_memory(expression):
    with pytest.raises(LimitError, match="512 MiB"):
        render(f"{{{{ ({expression}) | length }}}}")


@pytest.mark.parametrize(
    "source",
    [
        ENDLESS,
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "{{ lipsum(1000000) }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ [0] | slice(10**12) | max }}",
        "{{ ('a' * 10**7) | wordwrap(1) }}",
        SHARED + "{{ n.a == n.b }}",
    ],
)
def test_time_also_while_compiling(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.1)
    with pytest.raises((LimitError, InputError), match=r"0\.1 seconds"):
        render(source)


def test_size_and_the_next_template_works():
    doubling = (
        "{% set n = namespace(s='a' * size) %}"
        "{% for a in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}"
    )
    with pytest.raises(LimitError, match="512 MiB"):
        render(doubling, size=2 * 10**8)
    with pytest.raises(LimitError, match="67,108,864 characters"):
        render("{% for a in range(99999) %}{{ text }}{% endfor %}", text="a" * 1000)
    assert render("{{ text }}", text="é\n\0\ud800") == "é\n\0\ud800"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ " + "(" * 9999 + "1" + ")" * 9999 + " }}", "recursion"),
        ("{{ range(10**9) }}", "Range too big"),
        ("{{ raise_exception('a' * 10**7) }}", "^a{2000}$"),
        ("\n{% if %}", "not valid Jinja, at line 2"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% set n = namespace(m=messages) %}{{ n.m.pop().pop('role') }}", "unsafe"),
    ],
    ids=lambda value: value[:24],
)
def test_other_faults(source, cause):
    with pytest.raises((ConfinedError, InputError), match=cause):
        render(source, messages=[QUESTION])


def test_a_template_that_nobody_waits_for_is_stopped():
    template, cancelled = SandboxedTemplate(ENDLESS), threading.Event()
    child = pool._idle[-1].process
    threading.Timer(0.1, cancelled.set).start()
    with pytest.raises(Cancelled):
        run_cancellable(cancelled, lambda: template.render({}))
    assert child.returncode == -signal.SIGKILL


def test_threads_get_their_own_answers_and_a_dead_child_is_replaced():
    template = SandboxedTemplate("{{ n }}")
    child = pool._idle[-1].process
    os.kill(child.pid, signal.SIGKILL)
    child.wait()
    with ThreadPoolExecutor(3) as threads:
        texts = list(threads.map(lambda n: template.render({"n": n}), range(200)))
    assert texts == list(map(str, range(200)))


def test_every_real_template_renders_as_in_transformers():
    messages = [QUESTION, {"role": "assistant", "content": "Done, 世界."}, QUESTION]
    variables = {**SPECIAL, "messages": messages, "tools": DECLARED, "add_generation_prompt": True}
    compared = 0
    for path in sorted((llama_cpp.FOLDER / "models/templates").glob("*.jinja")):
        source = path.read_text("utf-8")
        if "-tts" in path.name:  # These are large, and read text aloud.
            continue
        try:
            expected = _compile_jinja_template(source).render(variables)
        except Exception:  # It wants another kind of conversation.
            continue
        assert render(source, **variables) == expected, path.name
        compared += 1
    assert compared > 50
