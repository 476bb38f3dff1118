"""What the model says to each agent, and what must come of it."""

import json
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import mcp_vault
from PIL import Image

QUESTIONS = "Find the word.", "Thank you. Is that all?"
ANSWERS = "The first answer is heron.", "The second answer is otter."
# The model never says these, so only a tool can bring them into a prompt.
NOTE_WORD, VAULT_WORD = "marmalade-4471", "lighthouse-9035"

_MADE = {"made.txt": "patched\n"}
_PATCH = "*** Begin Patch\n*** Add File: made.txt\n+patched\n*** End Patch\n"
_NO_IMAGE, _NO_DOCUMENT = "Left out: an image", "Left out: a file"


@dataclass(frozen=True)
class Step:
    reply: str | dict[str, Any]
    result: str  # The next prompt must gain this text.


@dataclass(frozen=True)
class Case:
    agent: str
    title: str  # Of its recipe.
    sign: str  # The conversation's prompts have this text, and side requests do not.
    first: list[str]  # The arguments before each question.
    second: list[str]
    steps: list[Step]
    options: list[str] = field(default_factory=list)  # For both turns.
    left_out: str = ""  # The start of a line of the recipe.
    written: dict[str, str] = field(default_factory=dict)  # Files that the tools must leave.
    # The most tokens of the previous prompt that may be computed again: the cache keeps whole
    # pages of 64, and a template may spell the start of a past reply in another way.
    uncached: int = 128


def write_project(folder: Path) -> None:
    (folder / "note.txt").write_text(f"{NOTE_WORD}\n")
    rules = (f"Rule {n}: keep function number {n} short.\n" for n in range(400))
    (folder / "RULES.md").write_text("".join(rules))
    for name in ("red.png", "red.pdf"):
        Image.new("RGB", (32, 32), "red").save(folder / name)
    git = "git", "-c", "user.name=Check", "-c", "user.email=check@example.com"
    for words in (["init"], ["add", "."], ["commit", "--message=Start"]):
        subprocess.run([*git, *words], cwd=folder, check=True, capture_output=True)


def cases(project: Path) -> dict[str, Case]:
    """The case with an agent's own name follows its recipe exactly."""
    note, picture = str(project / "note.txt"), str(project / "red.png")
    vault = [mcp_vault.__file__, VAULT_WORD]
    servers = {"mcpServers": {"vault": {"command": sys.executable, "args": vault}}}
    claude = Case(
        "claude-code",
        "Claude Code",
        "ToolSearch",
        ["-p"],
        ["--continue", "-p"],
        [
            _call("Read", NOTE_WORD, file_path=note),
            _call("Read", _NO_IMAGE, file_path=picture),
            _call("Read", _NO_DOCUMENT, file_path=str(project / "red.pdf")),
            _call("ToolSearch", mcp_vault.DESCRIPTION, query="select:mcp__vault__look_up"),
            _call("mcp__vault__look_up", VAULT_WORD, key="word"),
        ],
        [f"--mcp-config={json.dumps(servers)}", "--allowedTools=mcp__vault__look_up"],
    )
    look_up = _call("mcp__vault.look_up", VAULT_WORD, key="word")
    codex = Case(
        "codex",
        "Codex",
        "exec_command",
        ["exec"],
        ["exec", "resume", "--last"],
        [
            _call("exec_command", NOTE_WORD, cmd="cat note.txt"),
            _call("view_image", _NO_IMAGE, path=picture),
            look_up,
        ],
        [
            "--config=sandbox_mode=workspace-write",
            f"--config=mcp_servers.vault.command={json.dumps(sys.executable)}",
            f"--config=mcp_servers.vault.args={json.dumps(vault)}",
        ],
    )
    # Codex offers each model other tools. Its default one gets them inside a custom tool.
    in_javascript = [
        _call("exec", NOTE_WORD, input='text(await tools.exec_command({cmd: "cat note.txt"}))'),
        _call("exec", "Script completed", input=f"await tools.apply_patch({json.dumps(_PATCH)})"),
        _call("collaboration.list_agents", "agent_status"),
    ]
    patching = [
        _call("apply_patch", "Success. Updated", input=_PATCH),
        _call("tool_search", mcp_vault.DESCRIPTION, query="vault"),
        look_up,
    ]
    return {
        "claude-code": claude,
        "claude-code/default-model": replace(claude, left_out="export ANTHROPIC_MODEL="),
        "codex": codex,
        "codex/default-model": replace(
            codex, left_out="model =", steps=in_javascript, written=_MADE
        ),
        "codex/gpt-5.5": replace(
            codex, options=[*codex.options, "--config=model=gpt-5.5"], steps=patching, written=_MADE
        ),
        "opencode": Case(
            "opencode",
            "opencode",
            "todowrite",
            ["run"],
            ["run", "--continue"],
            [_call("read", NOTE_WORD, filePath=note)],
        ),
        # On --continue, qwen-code drops the date from the last question, which changes that turn.
        "qwen-code": Case(
            "qwen-code",
            "qwen-code",
            "grep_search",
            ["-p"],
            ["--continue", "-p"],
            [_call("read_file", NOTE_WORD, file_path=note)],
            uncached=512,
        ),
        # aider has no tool calls. It adds a file that a reply names, and applies a reply's edits.
        # It also puts those files and a reminder after the history, so they are computed again.
        "aider": Case(
            "aider",
            "aider",
            "Rule 399",
            ["--message"],
            ["--restore-chat-history", "--message"],
            [Step("Please add note.txt to the chat.", NOTE_WORD)],
            ["--yes-always", "--no-pretty", "--read=RULES.md"],
            written={"note.txt": "edited\n"},
            uncached=512,
        ),
    }


def replies(case: Case) -> list[str | dict[str, Any]]:
    edit = "\n\nnote.txt\n```\nedited\n```\n" if case.agent == "aider" else ""
    return [*(step.reply for step in case.steps), ANSWERS[0] + edit, ANSWERS[1]]


def _call(name: str, result: str, **arguments: str) -> Step:
    return Step({"name": name, "arguments": arguments}, result)
