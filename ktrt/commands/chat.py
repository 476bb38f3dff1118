"""`ktrt chat` and `ktrt run`: a model in the terminal."""

import contextlib
import re
import sys

import click

from ktformats.errors import CheckError, InputError
from ktrt.chat import Content, Reasoning
from ktrt.chat.json_values import require_writable
from ktrt.chat.tokenizer import require_unicode
from ktrt.console import notice
from ktrt.inference import Model
from ktrt.inference.options import Conversation, Options
from ktrt.inference.pipeline import Pipeline

# A terminal would obey these, so a model could move the cursor or write to the clipboard.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def without_controls(text: str) -> str:
    return _CONTROLS.sub("", text)


def answer_once(model: Model, text: str, raw: bool, options: Options) -> None:
    pipeline = model._pipeline
    require_unicode(text, "prompt")
    if raw or pipeline.template is None:
        prompt = pipeline.text_prompt(text)
    else:
        messages = [{"role": "user", "content": text}]
        prompt = pipeline.chat_prompt(Conversation(messages, separated=False))
    for piece in model._stream(prompt, options):
        click.echo(without_controls(piece) if sys.stdout.isatty() else piece, nl=False)
    click.echo()


def converse(model: Model, system: str | None, options: Options) -> None:
    """Answers each line of stdin. Replies go to stdout, and reasoning to stderr."""
    pipeline = model._pipeline
    if pipeline.template is None:
        raise InputError("This model has no chat template. Give one with --chat-template.")
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` editing and history)
        notice(f"Chatting with {model.name}. /clear forgets, Ctrl-C stops a reply, Ctrl-D leaves.")
    opening = [{"role": "system", "content": system}] if system else []
    messages = opening
    while (line := _read_line("\n> " if interactive else "")) != "/exit":
        if line == "/clear":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, _answer(pipeline, asked, options)]
            except (InputError, CheckError) as error:
                if not interactive or not pipeline.engine.alive:
                    raise
                notice(f"{error} /clear starts again.")


def _read_line(prompt: str) -> str:
    try:
        return input(prompt).strip()
    except EOFError:
        return "/exit"
    except UnicodeDecodeError as error:
        raise InputError(f"The input is not valid {error.encoding}.") from None


def _answer(pipeline: Pipeline, messages: list[dict[str, str]], options: Options) -> dict[str, str]:
    content = reasoning = ""
    require_writable(messages, "messages")
    steps = pipeline.stream(pipeline.chat_prompt(Conversation(messages)), options)
    with contextlib.closing(steps), contextlib.suppress(KeyboardInterrupt):
        for part in (part for parts in steps for part in parts):
            if isinstance(part, Reasoning):
                reasoning += part.text
                click.secho(without_controls(part.text), nl=False, err=True, dim=True)
            elif isinstance(part, Content):
                if reasoning and not content:
                    notice("\n")
                content += part.text
                click.echo(without_controls(part.text), nl=False)
    click.echo()
    reply = {"role": "assistant", "content": content}
    return reply | {"reasoning_content": reasoning} if reasoning else reply
