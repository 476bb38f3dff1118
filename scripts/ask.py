"""Serves a pack for one chat request, and prints the reply as it streams: ask.py PACK QUESTION"""

import json
import sys
from pathlib import Path

from serving import post, serve


def main(pack: str, question: str) -> None:
    messages = [{"role": "user", "content": question}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 512, "stream": True}
    with serve(Path(pack)) as (_, address), post(f"{address}/chat/completions", body) as reply:
        print(f"> {question}")
        for line in reply:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise SystemExit(event["error"]["message"])
                print(event["choices"][0]["delta"].get("content") or "", end="", flush=True)
        print()


if __name__ == "__main__":
    main(*sys.argv[1:])
