"""What both commands say on stderr, and how they end."""

import contextlib
import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NoReturn

import click

from ktformats.errors import CheckError, InputError

_LOG_EVERY_SECONDS = 10


def notice(message: str) -> None:
    click.echo(message, err=True)


def size_text(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def parse_size(text: str | int) -> int:
    """Bytes from 800M, 1.5GB or 16GiB. As in dd, GB is 10^9, and G and GiB are 2^30."""
    found = re.fullmatch(r"(\d{1,18}(?:\.\d*)?) *(?:([KMGT])(I?B)?|B)?", str(text).strip().upper())
    if not found or not float(found[1]):
        raise InputError(f"{text!r} is not a size. Write it as 800M or 16G.")
    power = "KMGT".index(found[2]) + 1 if found[2] else 0
    return math.ceil(float(found[1]) * (1000 if found[3] == "B" else 1024) ** power)


def duration_text(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a thread-safe `advance`. A terminal gets a bar, and a log a line now and then."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True)
        with Progress(console=console, transient=True, speed_estimate_period=300) as bar:
            yield partial(bar.advance, bar.add_task(label, total=total))
        return
    lock, done = threading.Lock(), 0
    start = logged = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, logged
        with lock:
            done, now = done + amount, time.monotonic()
            if done and now - logged >= _LOG_EVERY_SECONDS:
                logged, left = now, duration_text((now - start) * (total / done - 1))
                notice(f"{label}: {done / total:.0%}, ETA {left}")

    yield advance


def run_command(
    command: click.Command, name: str, arguments: list[str], hints: Mapping[str, str] | None = None
) -> NoReturn:
    """Exits 0 on success, 1 when a check fails and 2 on bad input, with no traceback.

    `hints` says what to use in place of other programs' words, whose spellings are a key.
    """
    status, message = 2, ""
    try:
        status = command.main(arguments, prog_name=name, standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        for word in (argument.partition("=")[0] for argument in arguments):
            for spellings, ours in (hints or {}).items():
                if word in spellings.split():
                    notice(f"In place of {word}, use {ours}.")
    except click.Abort:
        status, message = 130, "interrupted"
    except CheckError as error:
        status, message = 1, str(error)
    except InputError as error:
        message = str(error)
    except MemoryError:
        message = "Out of memory. Free some, or use fewer threads or a shorter context."
    except OSError as error:
        is_named = isinstance(error.filename, str | bytes)
        place = f"{os.fsdecode(error.filename)}: " if is_named else ""
        message = f"{place}{error.strerror or error}."
    if message:
        notice(f"{name}: {message}")
    sys.exit(status)
