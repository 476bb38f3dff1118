"""Takes one agent through one case. check_clients.py starts it in namespaces of its own."""

import argparse
import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import isolation
from agent_cases import QUESTIONS, Case, cases, replies, write_project
from agent_verdict import faults, summary
from recipes import read_recipe, server_flags
from serving import serve

_PORT = 30000  # The default, which is free in a new namespace.
_TURN_SECONDS = 3600
_SHOWN_CHARACTERS = 1500


@contextlib.contextmanager
def scripted_server(folder: Path, script: object, pack: str, *flags: str) -> Iterator[None]:
    (folder / "script.json").write_text(json.dumps(script))
    (folder / "record.jsonl").touch()
    program = Path(__file__).with_name("scripted_serve.py")
    ktrt = sys.executable, program, folder / "script.json", folder / "record.jsonl"
    with (
        (folder / "server.log").open("w") as log,
        contextlib.redirect_stderr(log),
        serve(Path(pack), f"--port={_PORT}", *server_flags(), *flags, ktrt=ktrt),
    ):
        yield


def follow_recipe(case: Case, home: Path, project: Path) -> list[str]:
    """Writes the recipe's files, and returns a command that takes the agent's arguments."""

    def kept(text: str) -> str:
        lines = text.splitlines(keepends=True)
        return "".join(line for line in lines if not line.startswith(case.left_out or ()))

    recipe = read_recipe(case.title)
    for name, text in recipe.files.items():
        path = home / name[2:] if name.startswith("~/") else project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(kept(text))
    return ["sh", "-ec", f'{kept(recipe.shell)} "$@"', "recipe", *case.options]


def drive(name: str, folder: Path, prefill_seconds: float, flags: list[str]) -> None:
    isolation.bring_up_loopback()
    home, project = folder / "home", folder / "project"
    home.mkdir()
    project.mkdir()
    write_project(project)
    case = cases(project)[name]
    command = follow_recipe(case, home, project)
    script = {"sign": case.sign, "replies": replies(case), "prefill_seconds": prefill_seconds}
    found, outputs, said = [], [], ""
    with scripted_server(folder, script, *flags):
        for words, question in zip((case.first, case.second), QUESTIONS, strict=True):
            limit = prefill_seconds + _TURN_SECONDS
            try:
                done = isolation.run(
                    [*command, *words, question], folder / "bin", home, project, limit
                )
            except subprocess.TimeoutExpired:
                found.append(f"The agent had not finished after {limit:.0f} s.")
                break
            outputs.append(done.stdout)
            said += done.stderr + done.stdout
            if done.returncode:
                found.append(f"The agent exited with {done.returncode}.")
                break
    (folder / "agent.log").write_text(said)
    record = list(map(json.loads, (folder / "record.jsonl").read_text().splitlines()))
    found += faults(case, record, outputs, prefill_seconds)
    for file, text in case.written.items():
        if not (project / file).exists() or (project / file).read_text() != text:
            found.append(f"The agent did not write {file}.")
    if found:
        logs = (folder / log for log in ("agent.log", "server.log"))
        ends = (f"The end of {log.name}:\n{log.read_text()[-_SHOWN_CHARACTERS:]}" for log in logs)
        raise SystemExit("\n".join([*found, *ends]))
    print(summary(record))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case")
    parser.add_argument("folder", type=Path, help="has the agent in bin/, and takes the logs")
    parser.add_argument("prefill_seconds", type=float)
    parser.add_argument(
        "flags", nargs=argparse.REMAINDER, help="the pack, then flags of ktrt serve"
    )
    given = parser.parse_args()
    drive(given.case, given.folder, given.prefill_seconds, given.flags)
