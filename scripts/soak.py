"""Soaks `ktrt serve` with mixed requests, and times a long conversation's second turn.

Each request holds a code of its own for the model to repeat. A reply is mixed up with another
if it holds that one's code, or if it lacks its own and has it when asked again alone.
"""

import argparse
import contextlib
import http.client
import json
import random
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from harness import anonymous_bytes
from serving import serve

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
CHAT_ROUTES = (CHAT, MESSAGES, RESPONSES)

HANG_SECONDS = 180
CONVERSATION_TOKENS = 4000
SECOND_TURN_TARGET = 0.05
MOST_ASKED_AGAIN = 40
MEMORY_SAMPLES = 10

_SYSTEM = {"role": "system", "content": "Be brief."}
_WORDS = ("river", "stone", "market", "winter", "garden", "engine", "letter", "harbor", "世界")
_ENDS = (b"[DONE]", b"message_stop", b"response.completed", b"response.incomplete")
_TEXT_MEMBERS = ("content", "text", "delta", "arguments", "partial_json")
_MALFORMED: list[tuple[str, object, int]] = [
    (CHAT, b'{"messages": [', 400),
    (CHAT, b"[" * 100_000, 400),
    (CHAT, {"messages": [{"role": "user", "content": "\ud83d"}]}, 400),
    (CHAT, {"messages": [_SYSTEM], "best_of": 2}, 400),
    (CHAT, {"messages": [_SYSTEM], "tool_choice": "required"}, 400),
    (CHAT, {"messages": [_SYSTEM], "max_tokens": -9}, 400),
    (COMPLETIONS, {"prompt": [10**9]}, 400),
    (COMPLETIONS, {"prompt": "x", "temperature": -1}, 400),
    (COMPLETIONS, {"prompt": "x", "logit_bias": {"99999999": 1}}, 400),
    (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400),
    (RESPONSES, {"input": "x", "text": {"format": {"type": "json_schema", "schema": 1}}}, 400),
    ("/v1/embeddings", {"input": []}, 400),
    ("/v1/nothing", {}, 404),
]


class Fault(Exception):
    """The server did something that it must not."""


class Server:
    def __init__(self, address: str) -> None:
        self._authority = urlsplit(address).netloc

    @contextlib.contextmanager
    def send(self, route: str, body: object = None) -> Iterator[http.client.HTTPConnection]:
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection = http.client.HTTPConnection(self._authority, timeout=HANG_SECONDS)
        with contextlib.closing(connection):
            connection.request("GET" if data is None else "POST", route, data)
            yield connection

    def read(self, route: str, body: object = None, status: int = 200) -> bytes:
        with self.send(route, body) as connection:
            response = connection.getresponse()
            if response.status != status:
                raise Fault(f"{route} answered {response.status}: {response.read(300)!r}")
            deadline, content = time.monotonic() + HANG_SECONDS, b""
            while more := response.read1():  # Heartbeats would keep a hung stream open for good.
                content += more
                if time.monotonic() > deadline:
                    raise Fault(f"{route} hung")
            return content

    def json(self, route: str, body: object) -> Any:
        return json.loads(self.read(route, body))

    def text(self, route: str, body: dict[str, Any]) -> str:
        """Gives what the model said, in any API, whole or streamed."""
        content = self.read(route, body)
        if not body.get("stream"):
            return _texts(json.loads(content))
        events = [line[6:] for line in content.splitlines() if line.startswith(b"data: ")]
        parsed = [json.loads(event) for event in events if event != b"[DONE]"]
        if not events or not any(end in events[-1] for end in _ENDS) or "error" in parsed[-1]:
            raise Fault(f"{route} broke off a stream: {content[-300:]!r}")
        return _texts([e for e in parsed if route != RESPONSES or e["type"].endswith(".delta")])

    def metric(self, name: str) -> float:
        return float(re.findall(rf"(?m)^ktrt_{name} (\S+)", self.read("/metrics").decode())[0])


def _texts(value: Any, name: str = "") -> str:
    if isinstance(value, str):
        return value if name in _TEXT_MEMBERS else ""
    if isinstance(value, dict):
        return "".join(_texts(child, key) for key, child in value.items())
    return "".join(map(_texts, value)) if isinstance(value, list) else ""


def chat_body(route: str, turns: list[dict[str, str]], tokens: int, stream: bool) -> dict[str, Any]:
    names = ("input", "max_output_tokens") if route == RESPONSES else ("messages", "max_tokens")
    return {
        names[0]: [_SYSTEM, *turns],
        names[1]: tokens,
        "temperature": 0,
        "stream": stream,
        "chat_template_kwargs": {"enable_thinking": False},
    }


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def filler(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(_WORDS, k=words))


class Soak:
    """Each kind of visit is a method, which takes its own code and random generator."""

    def __init__(self, server: Server, pid: int, requests: int, seed: int) -> None:
        self._server, self._pid, self._total = server, pid, requests
        self._lock = threading.Lock()
        self._start = time.monotonic()
        self._finished = 0
        self._codes: set[str] = set()
        self._unproven: list[tuple[str, dict[str, Any], str]] = []
        self.kinds = Counter[str]()
        self.proven = 0
        self.faults: list[str] = []
        self.memory: list[int] = []
        self.visits = self._plan(random.Random(seed))

    def _plan(self, rng: random.Random) -> list[tuple[Callable[..., None], int, str]]:
        mix = {  # Its weight, and its count of requests.
            self.short: (36, 1),
            self.long: (2, 1),
            self.multi_turn: (6, 3),
            self.completion: (8, 1),
            self.schema: (4, 1),
            self.tool_call: (2, 1),
            self.embedding: (4, 1),
            self.malformed: (16, 1),
            self.disconnect: (10, 1),
        }
        visits, left = [], self._total
        for code in map(str, rng.sample(range(10**7, 10**8), self._total)):
            fitting = [kind for kind, (_, count) in mix.items() if count <= left]
            if not fitting:
                break
            [kind] = rng.choices(fitting, [mix[kind][0] for kind in fitting])
            visits.append((kind, mix[kind][1], code))
            self._codes.add(code)
            left -= mix[kind][1]
        return visits

    def visit(self, kind: Callable[..., None], requests: int, code: str) -> None:
        if len(self.faults) >= 10:
            return
        try:
            kind(code, random.Random(code))
        except (Fault, OSError, http.client.HTTPException, ValueError, LookupError) as error:
            self.faults.append(f"{kind.__name__} {code}: {error!r}")
        with self._lock:
            self.kinds[kind.__name__] += requests
            self._finished += requests
            if self._finished * MEMORY_SAMPLES >= self._total * (len(self.memory) + 1):
                self.memory.append(anonymous_bytes(self._pid))
                seconds, megabytes = time.monotonic() - self._start, self.memory[-1] / 1e6
                print(
                    f"{self._finished:6} requests {seconds:5.0f} s {megabytes:7.0f} MB", flush=True
                )

    def short(self, code: str, rng: random.Random) -> None:
        asking = rng.choice(["Repeat this number: {}", "请重复这个数字：{}"])
        self._chat(rng.choice(CHAT_ROUTES), [user(asking.format(code))], code, rng)

    def long(self, code: str, rng: random.Random) -> None:
        text = f"{filler(rng, rng.randrange(400, 2000))}\n\nRepeat this number: {code}"
        self._chat(rng.choice(CHAT_ROUTES), [user(text)], code, rng)

    def multi_turn(self, code: str, rng: random.Random) -> None:
        route, turns = rng.choice(CHAT_ROUTES), [user(f"Repeat this number: {code}")]
        for _ in range(3):
            said = self._chat(route, turns, code, rng)
            turns = [*turns, {"role": "assistant", "content": said}, user("Repeat the number.")]

    def completion(self, code: str, rng: random.Random) -> None:
        body = {"prompt": f"id={code}\n" * 2 + "id=", "max_tokens": 9, "temperature": 0}
        body |= rng.choice([{}, {"stream": True}, {"n": 2}, {"logprobs": 2}])
        self._ask(COMPLETIONS, body, code)

    def schema(self, code: str, rng: random.Random) -> None:
        body = chat_body(CHAT, [user("Answer in JSON.")], 80, rng.random() < 0.5)
        wanted = {"type": "json_schema", "json_schema": {"name": "id", "schema": _holding(code)}}
        self._ask_for_json(body | {"response_format": wanted}, code)

    def tool_call(self, code: str, rng: random.Random) -> None:
        body = chat_body(CHAT, [user("Open it.")], 80, rng.random() < 0.5)
        tool = {"type": "function", "function": {"name": "open", "parameters": _holding(code)}}
        self._ask_for_json(body | {"tools": [tool], "tool_choice": tool}, code)

    def embedding(self, code: str, rng: random.Random) -> None:
        body = {"input": [code, "anchor", code]}
        if rng.random() < 0.5:
            vectors = self._server.json("/api/embed", body)["embeddings"]
        else:
            vectors = [
                row["embedding"] for row in self._server.json("/v1/embeddings", body)["data"]
            ]
        own, anchor, again = vectors
        if own == anchor or sum(a * b for a, b in zip(own, again, strict=True)) < 0.9999:
            raise Fault("embeddings mixed up between inputs")

    def malformed(self, code: str, rng: random.Random) -> None:
        if "error" not in json.loads(self._server.read(*rng.choice(_MALFORMED))):
            raise Fault("a refusal with no error")

    def disconnect(self, code: str, rng: random.Random) -> None:
        """Left running, these would fill the server for minutes."""
        route = rng.choice(CHAT_ROUTES)
        body = chat_body(route, [user(f"Repeat this number: {code}")], 3000, rng.random() < 0.7)
        with self._server.send(route, body | {"ignore_eos": True}):
            time.sleep(rng.choice([0, 0.05, 0.5, 1.5]))

    def ask_again_alone(self) -> tuple[int, int]:
        """Returns how many replies lacked their code, and how many of those were asked again."""
        again = self._unproven[:MOST_ASKED_AGAIN]
        for route, body, code in again:
            if code in self._server.text(route, body):
                self.faults.append(f"{route} {code}: the reply has its code only when alone")
        return len(self._unproven), len(again)

    def _chat(self, route: str, turns: list[dict[str, str]], code: str, rng: random.Random) -> str:
        return self._ask(route, chat_body(route, turns, 20, rng.random() < 0.5), code)

    def _ask_for_json(self, body: dict[str, Any], code: str) -> None:
        if json.loads(said := self._ask(CHAT, body, code)) != {"id": code}:
            raise Fault(f"a reply outside its schema: {said!r}")

    def _ask(self, route: str, body: dict[str, Any], code: str) -> str:
        said = self._server.text(route, body)
        if self._codes.intersection(re.findall(r"\d{8}", said)) - {code}:
            raise Fault(f"a reply with another request's code: {said!r}")
        with self._lock:
            if code in said:
                self.proven += 1
            else:
                self._unproven.append((route, body, code))
        return said


def _holding(code: str) -> dict[str, Any]:
    properties = {"id": {"const": code}}
    closed = {"required": ["id"], "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def require_idle(server: Server) -> None:
    time.sleep(2)  # The last disconnects take a step to arrive.
    server.read("/health")
    for name in ("requests_running", "requests_waiting", "kv_pages_in_use", "failures_total"):
        if count := server.metric(name):
            raise Fault(f"{name} is {count:.0f} with no client left")


def time_second_turn(server: Server, seed: int) -> float:
    """The second turn's time to its first token, as a share of the first turn's."""
    tokens = server.json("/tokenize", {"prompt": filler(random.Random(seed), CONVERSATION_TOKENS)})
    text = server.json("/detokenize", {"tokens": tokens["tokens"][:CONVERSATION_TOKENS]})["prompt"]
    turns, seconds = [user(f"{text}\n\nWhat is this about?")], []
    for name in ("first", "second"):
        start = time.perf_counter()
        usage = server.json(CHAT, chat_body(CHAT, turns, 1, False))["usage"]
        seconds.append(time.perf_counter() - start)
        print(
            f"The {name} turn: {usage['prompt_tokens']} tokens, "
            f"{usage['prompt_tokens_details']['cached_tokens']} cached, "
            f"first token in {seconds[-1]:.3f} s"
        )
        said = server.text(CHAT, chat_body(CHAT, turns, 32, False))
        turns += [{"role": "assistant", "content": said}, user("Say that more briefly.")]
    return seconds[1] / seconds[0]


def run(server: Server, soak: Soak, clients: int, seed: int) -> None:
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda visit: soak.visit(*visit), soak.visits))
    print(", ".join(f"{count} {kind}" for kind, count in soak.kinds.most_common()))
    require_idle(server)
    lacking, again = soak.ask_again_alone()
    print(f"{soak.proven} replies held their own code; {lacking} none, {again} asked again alone")
    halfway, last = soak.memory[(len(soak.memory) - 1) // 2], soak.memory[-1]
    print(f"Anonymous memory grew {last / halfway - 1:+.1%} over the second half")
    share = time_second_turn(server, seed)
    print(f"The second turn took {share:.1%} of the first's time")
    if share >= SECOND_TURN_TARGET:
        raise Fault(f"the second turn's target is under {SECOND_TURN_TARGET:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to ktrt serve.")
    parser.add_argument("pack", type=Path)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    given, flags = parser.parse_known_args()
    if min(given.requests, given.clients) < 1:
        parser.error("--requests and --clients must be 1 or more")
    with serve(given.pack, *flags) as (pid, address):
        server = Server(address)
        soak = Soak(server, pid, given.requests, given.seed)
        try:
            run(server, soak, given.clients, given.seed)
        except (Fault, OSError, http.client.HTTPException) as error:
            soak.faults.append(repr(error))
    print("\n".join(f"FAIL {fault}" for fault in soak.faults) or "Passed")
    sys.exit(bool(soak.faults))


if __name__ == "__main__":
    main()
