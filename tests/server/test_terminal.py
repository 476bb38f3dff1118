"""`ktrt chat`."""

import io

import pytest

from ktrt.commands.chat import converse
from ktrt.inference.options import Options
from server.scripted_engine import ScriptedEngine, scripted_model


def test_the_history_grows_until_it_is_cleared(monkeypatch, capsys):
    engine = ScriptedEngine()
    engine.reply = "<think>Hm.</think>Yes"
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n\nb\n/clear\nc\n/exit\nd\n"))
    converse(scripted_model(engine), "S", Options())
    out, err = capsys.readouterr()
    assert (out, err.split()) == ("Yes\n" * 3, ["Hm."] * 3)
    second = f"[system]S[user]a[assistant]{engine.reply}[user]b[assistant]"
    assert len(engine.requests[1].prompt) == len(second)
    assert engine.last_prompt == "[system]S[user]c[assistant]"


def test_a_reply_cannot_control_the_terminal(monkeypatch, capsys):
    engine = ScriptedEngine()
    engine.reply = "a\x1b]0;title\x07\r\x9bb\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("x"))
    converse(scripted_model(engine), None, Options())
    assert capsys.readouterr().out == "a]0;titleb\n\n"


def test_the_command_answers_as_run_does(command, tiny_pack, monkeypatch):
    flags = (tiny_pack("granitemoe", "bf16"), "--max-tokens=20", "--temperature=0", "--threads=1")
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    chat, run = command("ktrt", "chat", *flags), command("ktrt", "run", *flags, "--prompt=Hello")
    assert chat.status == 0
    assert list(filter(str.isprintable, chat.out)) == list(filter(str.isprintable, run.out))


@pytest.mark.parametrize(("terminal", "shown"), [(True, "ab\n"), (False, "a\x07\rb\n")])
def test_run_drops_controls_only_for_a_terminal(command, monkeypatch, terminal, shown):
    engine = ScriptedEngine()
    engine.reply = "a\x07\rb"
    monkeypatch.setattr("ktrt.cli._loader", lambda **_: lambda: scripted_model(engine))
    monkeypatch.setattr("sys.stdout.isatty", lambda: terminal)
    assert command("ktrt", "run", "pack", "--prompt=x").out == shown
