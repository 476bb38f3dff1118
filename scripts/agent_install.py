"""Installs the coding agents into a folder, without running any of them."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Release:
    package: str
    version: str
    command: str
    program: str  # A pattern under the folder. The first match is taken.


RELEASES = {
    "claude-code": Release(
        "@anthropic-ai/claude-code",
        "2.1.358",
        "claude",
        "node_modules/@anthropic-ai/claude-code-linux-*/claude",
    ),
    "codex": Release("@openai/codex", "0.177.3", "codex", "node_modules/.bin/codex"),
    "opencode": Release(
        "opencode-ai", "1.19.5", "opencode", "node_modules/opencode-linux-*/bin/opencode"
    ),
    "qwen-code": Release("@qwen-code/qwen-code", "0.24.4", "qwen", "node_modules/.bin/qwen"),
    "aider": Release("aider-chat", "0.86.2", "aider", "aider/bin/aider"),
}


def installed_version(agent: str, folder: Path) -> str | None:
    if agent == "aider":
        found = folder.glob("aider/lib/*/site-packages/aider_chat-*.dist-info")
        return next((path.stem.partition("-")[2] for path in found), None)
    manifest = folder / "node_modules" / RELEASES[agent].package / "package.json"
    return json.loads(manifest.read_text())["version"] if manifest.exists() else None


def install(agent: str, folder: Path, latest: bool) -> None:
    release = RELEASES[agent]
    if not latest and installed_version(agent, folder) == release.version:
        return
    if agent == "aider":
        wanted = release.package if latest else f"{release.package}=={release.version}"
        _run(sys.executable, "-m", "venv", folder / "aider")
        _run(folder / "aider/bin/pip", "install", "--quiet", "--upgrade", wanted)
    else:
        # An install script could start the agent here, where the network is open.
        wanted = f"{release.package}@{'latest' if latest else release.version}"
        _run("npm", "install", "--prefix", folder, "--ignore-scripts", "--save-exact", wanted)


def link(agent: str, folder: Path, programs: Path) -> None:
    """Puts the agent in `programs` under the name that its recipe uses."""
    release = RELEASES[agent]
    found = sorted(folder.glob(release.program))
    if not found:
        raise SystemExit(f"{folder} has no {release.program}.")
    programs.mkdir()
    (programs / release.command).symlink_to(found[0])
    if node := shutil.which("node"):  # A version manager keeps it outside the system's folders.
        (programs / "node").symlink_to(node)


def _run(*words: str | Path) -> None:
    if not shutil.which(words[0]):
        raise SystemExit(f"Installing the agents needs {words[0]}.")
    if subprocess.run(words, stdout=sys.stderr).returncode:
        raise SystemExit(f"This failed: {' '.join(map(str, words))}")
