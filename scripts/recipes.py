"""Reads the recipes out of the docs, so that what is checked is what people copy."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

CLIENTS_PAGE = Path(__file__).parents[1] / "docs/clients.md"

# A file's block follows a line that ends with its name and a colon.
_BLOCK = re.compile(r"(?:`([^`\n]+)`:\n\n)?^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Recipe:
    files: dict[str, str]
    shell: str  # Its last line starts the program.


def read_recipe(title: str, page: Path = CLIENTS_PAGE) -> Recipe:
    pattern = rf"^##+ {re.escape(title)}\n(.*?)(?=^##|\Z)"
    section = re.search(pattern, page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    blocks = _BLOCK.findall(section[1]) if section else []
    shell = [text for _, language, text in blocks if language == "sh"]
    if not shell:
        raise SystemExit(f"{page} has no commands under the heading {title}.")
    files = {name: text for name, language, text in blocks if name and language != "sh"}
    return Recipe(files, shell[0].strip())


def server_flags() -> list[str]:
    return shlex.split(read_recipe("Coding agents").shell.removeprefix("ktrt serve MODEL"))
