"""Serves a pack for one chat request, and prints the reply as it streams: ask.py PACK QUESTION"""

import sys
from pathlib import Path

from serving import chat, serve


def main(pack: str, question: str) -> None:
    with serve(Path(pack)) as (_, address):
        print(f"> {question}")
        for text, _ in chat(address, question, temperature=0, max_tokens=512):
            print(text, end="", flush=True)
        print()


if __name__ == "__main__":
    main(*sys.argv[1:])
