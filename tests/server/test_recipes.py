"""The recipes in the docs, and the checks that scripts/check_clients.py makes of the agents."""

import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import isolation
import pytest
import yaml
from agent_cases import ANSWERS, NOTE_WORD, QUESTIONS, cases
from agent_install import RELEASES
from agent_verdict import faults
from recipes import CLIENTS_PAGE, read_recipe, server_flags

DEPLOYING = CLIENTS_PAGE.with_name("deploying.md")
CASES = cases(Path("project"))


@pytest.mark.parametrize("name", CASES)
def test_each_recipe_starts_its_agent_with_the_servers_context(name):
    case, flags = CASES[name], server_flags()
    recipe = read_recipe(case.title)
    text = "\n".join([*recipe.files.values(), recipe.shell])
    release = RELEASES[case.agent]
    assert recipe.shell.splitlines()[-1].split()[0] == release.command
    assert flags[flags.index("--max-model-len") + 1] in text
    assert case.left_out in text
    assert f"{case.title} {release.version}" in CLIENTS_PAGE.read_text()


def test_nothing_runs_beside_a_network(monkeypatch, tmp_path):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(SystemExit, match="eth0"):
        isolation.run(["touch", "ran"], tmp_path, tmp_path, tmp_path, 10)
    assert not (tmp_path / "ran").exists()


def test_a_program_gets_nothing_of_our_environment(monkeypatch, tmp_path):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo")])
    lines = isolation.run(["env"], tmp_path, tmp_path, tmp_path, 10).stdout.splitlines()
    assert [line.partition("=")[0] for line in lines] == ["HOME", "PATH", "TMPDIR"]
    assert all(str(tmp_path) in line for line in lines)


def conversation():
    record, prompt = [{"route": "POST /v1/chat/completions", "status": 200}], ""
    added = f"read_file {QUESTIONS[0]}", NOTE_WORD, ANSWERS[0] + QUESTIONS[1]
    for number, (text, reply) in enumerate(zip(added, ("call", *ANSWERS), strict=True)):
        prompt += text
        counts = {"tokens": 1000 * (number + 1), "cached": 1000 * number, "seconds": 60}
        record += [{"submitted": "main"}, {"main": True, "prompt": prompt, "reply": reply} | counts]
    return record


@pytest.mark.parametrize(
    ("entry", "change", "complaint"),
    [
        (0, {"status": 404}, "got a 404"),
        (0, {"submitted": "main"}, "but 4 came"),
        (2, {"seconds": 59}, "took only 59 s"),
        (2, {"prompt": ""}, "did not offer read_file"),
        (2, {"reply": NOTE_WORD}, "Prompt 2 did not gain"),
        (4, {"prompt": "No such file"}, "Prompt 2 did not gain"),
        (6, {"prompt": QUESTIONS[1]}, "lost the first answer"),
        (6, {"cached": 1472}, "1,472 tokens from the cache"),
    ],
)
def test_each_flaw_in_a_conversation_is_found(entry, change, complaint):
    record = conversation()
    assert not list(faults(CASES["qwen-code"], record, list(ANSWERS), 60))
    record[entry] |= change
    [fault] = faults(CASES["qwen-code"], record, list(ANSWERS), 60)
    assert complaint in fault


def test_an_answer_must_reach_the_output():
    [fault] = faults(CASES["qwen-code"], conversation(), [ANSWERS[0], ""], 0)
    assert ANSWERS[1] in fault


def served_name(words):
    """Runs a recipe's `ktrt` command on a free port of loopback, until it has answered."""
    assert Path(words[0]).name == "ktrt"
    command = [sys.executable, "-m", "ktrt", *words[1:], "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = ""
            while not (found := re.search(r"at (http://\S+)/v1", said)):
                line = server.stderr.readline()
                assert line, said
                said += line
            with httpx.Client(base_url=found[1], trust_env=False) as client:
                assert client.get("/health").status_code == 200
                name = client.get("/v1/models").json()["data"][0]["id"]
        finally:
            server.terminate()
    assert server.returncode == 0
    return name


def only_file(title):
    [(name, text)] = read_recipe(title, DEPLOYING).files.items()
    return name, text


def test_the_units_command_serves_the_configuration_file(tiny_pack, tmp_path):
    name, text = only_file("A configuration file")
    settings = yaml.safe_load(text) | {"model": str(tiny_pack())}
    settings["max-model-len"] //= 128  # The small model has a short context.
    (tmp_path / "ktrt.yaml").write_text(yaml.safe_dump(settings))
    [line] = re.findall(r"^ExecStart=(.*)", only_file("systemd")[1], re.MULTILINE)
    assert served_name(shlex.split(line.replace(name, str(tmp_path / "ktrt.yaml"))))


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "ktrt.service"
    unit.write_text(only_file("systemd")[1].replace("/opt/ktrt/bin/ktrt", sys.executable))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0
    assert "ktrt.service" not in done.stderr  # An unknown key is only a warning.


def test_the_containers_sources_exist_and_its_entry_point_serves(tiny_pack):
    _, text = only_file("A container")
    for sources in re.findall(r"^COPY (\w.*) \S+$", text, re.MULTILINE):
        assert all((DEPLOYING.parents[1] / source).exists() for source in sources.split())
    [words] = re.findall(r"^ENTRYPOINT (.*)", text, re.MULTILINE)
    assert served_name([*json.loads(words), str(tiny_pack())])


def test_llama_swaps_commands_serve_their_names(tiny_pack):
    for name, model in yaml.safe_load(only_file("llama-swap")[1])["models"].items():
        line = model["cmd"].replace(f"/srv/packs/{name}", str(tiny_pack()))
        assert served_name(shlex.split(line.replace("${PORT}", "0"))) == name
