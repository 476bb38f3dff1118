"""What a parent and its child say to each other: one line of JSON each way."""

import json
from typing import IO, Any

MAX_BYTES = 512 * 2**20  # Of the child's address space.
OUT_OF_MEMORY = 3  # The child's exit status.


def send(pipe: IO[bytes], message: object) -> None:
    pipe.write(json.dumps(message, ensure_ascii=False).encode(errors="surrogatepass"))
    pipe.write(b"\n")
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    line = pipe.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(line)
