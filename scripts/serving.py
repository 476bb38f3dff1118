"""A `ktrt serve` on a loopback port, and the requests that the scripts send it."""

import contextlib
import json
import re
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator, Sequence
from http.client import HTTPResponse
from pathlib import Path
from typing import Any

_DRAIN_SECONDS = 30
_KTRT = sys.executable, "-m", "ktrt"
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def serve(pack: Path, *flags: object, ktrt: Sequence[object] = _KTRT) -> Iterator[tuple[int, str]]:
    """Yields the server's process id and address."""
    command = list(map(str, [*ktrt, "serve", pack, "--port=0", *flags]))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        # A full pipe would stop the server at its next line.
        relay = threading.Thread(target=sys.stderr.writelines, args=[process.stderr])
        try:
            said = ""
            for line in process.stderr or ():
                said += line
                if address := re.search(r"at (http://\S+)", line):
                    relay.start()
                    yield process.pid, address[1]
                    return
            raise SystemExit(said)
        finally:
            process.terminate()
            try:
                process.wait(_DRAIN_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
            if relay.is_alive():
                relay.join()


def serve_on_cpu(pack: Path, *flags: object) -> contextlib.AbstractContextManager[tuple[int, str]]:
    """For benchmarks, whose peers and limits are the CPU's."""
    return serve(pack, "--device=cpu", *flags)


def get(url: str) -> str:
    with _OPENER.open(url) as reply:
        return reply.read().decode()


def post(url: str, body: object) -> HTTPResponse:
    headers = {"Content-Type": "application/json"}
    return _OPENER.open(urllib.request.Request(url, json.dumps(body).encode(), headers))


def chat(address: str, prompt: str, **options: object) -> Iterator[tuple[str, Any]]:
    """Streams a reply. Yields each chunk's text, and its usage if it has one."""
    body = {"messages": [{"role": "user", "content": prompt}], "stream": True, **options}
    with post(f"{address}/chat/completions", body) as reply:
        for line in reply:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise SystemExit(chunk["error"]["message"])
                texts = (choice["delta"].get("content") or "" for choice in chunk["choices"])
                yield "".join(texts), chunk.get("usage")


def complete(address: str, prompt: list[int], new_tokens: int) -> tuple[float, float]:
    """Streams a sampled reply. Returns the seconds to its first piece and to its end."""
    body = {
        "prompt": prompt,
        "max_tokens": new_tokens,
        "temperature": 0.7,
        "top_p": 0.9,
        "seed": 0,
        "ignore_eos": True,
        "stream": True,
    }
    start = time.perf_counter()
    with post(f"{address}/completions", body) as reply:
        next(line for line in reply if line.startswith(b"data:"))  # Others only keep it alive.
        first = time.perf_counter() - start
        if not reply.read().rstrip().endswith(b"[DONE]"):
            raise SystemExit("The server did not finish a reply.")
    return first, time.perf_counter() - start
