"""`ktrt serve`, with the model held to scripted replies, and a record of what it was asked.

python scripts/scripted_serve.py SCRIPT.json RECORD.jsonl serve PACK [FLAGS]

Only the choice of each token is forced, so prompts, the prefix cache and parsing are the real ones.
"""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ktrt import cli, loading
from ktrt.engine.request import Constraint, Event, Request, Token
from ktrt.inference import Model
from ktrt.server import listener

SIDE_REPLY = "Nothing to add."


class Forced:
    """Allows only the script's next token, and only if the request's own constraint does."""

    def __init__(self, tokens: Sequence[int], own: Constraint | None) -> None:
        self._left, self._own = list(tokens), own

    def mask(self, logits: np.ndarray) -> None:
        if self._own:
            self._own.mask(logits)
        kept = logits[self._left[0]]
        logits[:] = -np.inf
        logits[self._left[0]] = kept

    def advance(self, token: int) -> None:
        if self._own:
            self._own.advance(token)
        del self._left[0]


class Script:
    """Prompts that hold `sign` get `replies` in turn. A reply is a text or a call."""

    def __init__(self, record: Path, sign: str, replies: list[Any], prefill_seconds: float) -> None:
        self._record, self._sign, self._replies = record, sign, replies
        self._prefill_seconds = prefill_seconds
        self._held_until: float | None = None

    def attach(self, model: Model) -> Model:
        self._pipeline = model._pipeline
        engine: Any = self._pipeline.engine
        submit, step = engine.submit, engine.runner.run

        def slow_step(*arguments: Any) -> np.ndarray:
            time.sleep(max(0, (self._held_until or 0) - time.monotonic()))
            return step(*arguments)

        engine.submit = lambda *requests: submit(*map(self._scripted, requests))
        engine.runner.run = slow_step
        return model

    def watch(self, app: ASGIApp) -> ASGIApp:
        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            async def noting(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self._note(route=f"{scope['method']} {scope['path']}", status=message["status"])
                await send(message)

            await app(scope, receive, noting)

        return watched

    def _scripted(self, request: Request) -> Request:
        tokenizer, template = self._pipeline.tokenizer, self._pipeline.template
        if not template or not template.dialect.syntax:
            raise ValueError("The model's chat template has no tool calls.")
        pieces = (tokenizer.token_bytes(token) or b"" for token in request.prompt)
        prompt = b"".join(pieces).decode(errors="replace")
        is_main = self._sign in prompt
        reply = self._replies.pop(0) if is_main and self._replies else SIDE_REPLY
        dialect = template.dialect
        text = (
            dialect.answer_start + reply
            if isinstance(reply, str)
            else template.dialect.syntax.write([reply])
        )
        if dialect.reasoning_after(prompt) == "open":
            text = dialect.tags.close + text
        tokens = [*tokenizer.encode(text, add_special_tokens=False), min(request.stop_tokens)]
        request.constraint = Forced(tokens, request.constraint)
        arrived, deliver = time.monotonic(), request.on_event
        if is_main and self._held_until is None:
            self._held_until = arrived + self._prefill_seconds

        def noting(event: Event) -> None:
            if isinstance(event, Token) and event.finish:
                self._note(
                    main=is_main,
                    prompt=prompt,
                    reply=text,
                    tokens=len(request.prompt),
                    cached=request.cached_tokens,
                    seconds=time.monotonic() - arrived,
                )
            deliver(event)

        request.on_event = noting
        self._note(submitted="main" if is_main else "side")
        return request

    def _note(self, **fields: object) -> None:
        with self._record.open("ab", buffering=0) as file:  # Two threads append to it.
            file.write(json.dumps(fields).encode() + b"\n")


def main() -> None:
    script = Script(Path(sys.argv[2]), **json.loads(Path(sys.argv[1]).read_text()))
    load, create = loading.load_model, listener.create_app
    del sys.argv[1:3]
    with (
        patch.object(loading, "load_model", lambda *a, **k: script.attach(load(*a, **k))),
        patch.object(listener, "create_app", lambda *a, **k: script.watch(create(*a, **k))),
    ):
        cli.main()


if __name__ == "__main__":
    main()
