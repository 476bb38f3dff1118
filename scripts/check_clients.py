"""Runs other people's clients against `ktrt serve`. docs/clients.md says how to install them."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import agent_install
import isolation
from agent_cases import cases
from serving import serve

AGENTS = tuple(cases(Path()))
CLIENTS = ("packages", "schemathesis", "guidellm", "lm-eval")
LOAD_REQUESTS = 12
TASK_ITEMS = 300

# Run by the clients' own Python, with the server's address and the model's name.
PACKAGES = """
import sys
import anthropic, ollama, openai

root, name = sys.argv[1:]
asked = {"model": name, "messages": [{"role": "user", "content": "Name a river."}]}
client = openai.OpenAI(base_url=f"{root}/v1", api_key="unused")
whole = client.chat.completions.create(**asked, temperature=0, max_tokens=12)
text = whole.choices[0].message.content
with client.chat.completions.stream(**asked, temperature=0, max_tokens=12) as stream:
    assert "".join(event.delta for event in stream if event.type == "content.delta") == text
short = {"model": name, "temperature": 0, "max_output_tokens": 12}
with client.responses.stream(input=asked["messages"], **short) as stream:
    assert "".join(e.delta for e in stream if e.type == "response.output_text.delta") == text
claude = anthropic.Anthropic(base_url=root, api_key="unused")
with claude.messages.stream(**asked, max_tokens=12, extra_body={"temperature": 0}) as stream:
    assert stream.get_final_text() == text
vector = client.embeddings.create(model=name, input="river").data[0].embedding
assert ollama.Client(root).embed(name, ["river"], keep_alive="5m").embeddings == [vector]
try:
    ollama.Client(root).chat(**asked)
    sys.exit("Ollama's chat was not refused.")
except ollama.ResponseError as error:
    assert "/v1/chat/completions" in error.error, error.error
"""


def run(arguments: argparse.Namespace, program: str, *words: object) -> None:
    command = [arguments.bin / program, *map(str, words)]
    if subprocess.run(command, cwd=arguments.scratch, stdout=sys.stderr).returncode:
        raise SystemExit(f"{program} failed.")


def packages(arguments: argparse.Namespace, root: str) -> None:
    run(arguments, "python", "-c", PACKAGES, root, arguments.source)


def schemathesis(arguments: argparse.Namespace, root: str) -> None:
    # No schema can say that a prompt fits the context, or that a named tool was offered.
    checks = "--checks=all", "--exclude-checks=positive_data_acceptance"
    effort = f"--max-examples={arguments.examples}", "--suppress-health-check=all", "--seed=0"
    # It may ask for over a hundred choices, each to the end of the context.
    patience = "--request-timeout=600", "--max-response-time=600", "--continue-on-failure"
    run(arguments, "st", "run", f"{root}/openapi.json", *checks, *effort, *patience)


def guidellm(arguments: argparse.Namespace, root: str) -> None:
    report = arguments.scratch / "load.json"
    for route in ("/v1/chat/completions", "/v1/completions", "/v1/responses"):
        options = {
            "backend": f"kind=openai_http,target={root},request_format={route}",
            "profile": "kind=concurrent,streams=4",
            "constraint": f"kind=max_requests,count={LOAD_REQUESTS}",
            "data": "kind=synthetic_text,prompt_tokens=48,output_tokens=8",
            "output": f"kind=json,path={report}",
        }
        flags = (f"--{name}={value}" for name, value in options.items())
        run(arguments, "guidellm", "run", *flags, "--disable-console")
        requests = json.loads(report.read_text())["benchmarks"][0]["requests"]
        lengths = [request["output_tokens"] for request in requests["successful"]]
        if lengths != [8] * LOAD_REQUESTS:
            raise SystemExit(f"{route} gave replies of {lengths} tokens. {requests['errored'][:1]}")


def write_task(text: Path, folder: Path) -> None:
    """As in LAMBADA, the task is to give the last word of each line's first sentence."""
    sentence = re.compile(r"^ *([^.\n]{40,}?)( [a-z]+) ?\.", re.MULTILINE)
    found = sentence.findall(text.read_text("utf-8"))[:TASK_ITEMS]
    items = [{"context": context, "target": target} for context, target in found]
    (folder / "items.json").write_text(json.dumps(items))
    task = {
        "task": "last_word",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "items.json"}, "cache_dir": "cache"},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{context}}",
        "doc_to_target": "{{target}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    }
    (folder / "last_word.yaml").write_text(json.dumps(task))


def lm_eval(arguments: argparse.Namespace, root: str) -> None:
    write_task(arguments.text, arguments.scratch)
    backends = {
        "hf": f"pretrained={arguments.source},dtype=float32",
        "local-completions": f"model={arguments.source},base_url={root}/v1/completions",
    }
    items: dict[str, list[Any]] = {}
    for backend, settings in backends.items():
        model = f"--model={backend}", f"--model_args={settings}", "--device=cpu", "--batch_size=8"
        task = "--include_path=.", "--tasks=last_word", "--log_samples", f"--output_path={backend}"
        run(arguments, "lm-eval", "run", *model, *task)
        [results] = (arguments.scratch / backend).rglob("results_*.json")
        [samples] = (arguments.scratch / backend).rglob("samples_*.jsonl")
        scores = json.loads(results.read_text())["results"]["last_word"]
        print(f"{backend}: accuracy {scores['acc,none']:.4f}, ", end="")
        print(f"perplexity {scores['perplexity,none']:.3f}")
        items[backend] = [json.loads(line) for line in samples.read_text().splitlines()]
    pairs = zip(*items.values(), strict=True)
    gaps = [abs(theirs["perplexity"] - ours["perplexity"]) for theirs, ours in pairs]
    mean = sum(gaps) / len(gaps)
    print(f"{len(gaps)} items. Log-likelihoods differ by {mean:.4f}, at most {max(gaps):.4f}")


def check_libraries(arguments: argparse.Namespace, names: list[str], flags: list[str]) -> None:
    arguments.bin = arguments.bin.absolute()
    if Path(arguments.source).exists():
        arguments.source = str(Path(arguments.source).absolute())
    checks = dict(zip(CLIENTS, (packages, schemathesis, guidellm, lm_eval), strict=True))
    flags = [*flags, f"--served-model-name={arguments.source}"]
    with serve(arguments.pack, *flags) as (_, address), tempfile.TemporaryDirectory() as scratch:
        arguments.scratch = Path(scratch)
        for name in names:
            checks[name](arguments, address.removesuffix("/v1"))
            print(f"{name}: done")


def check_agents(arguments: argparse.Namespace, names: list[str], flags: list[str]) -> None:
    isolation.require_namespaces()
    installed = arguments.agents.absolute()
    agents = {name: cases(Path())[name].agent for name in names}
    for agent in dict.fromkeys(agents.values()):
        agent_install.install(agent, installed, arguments.latest)

    def passes(name: str) -> bool:
        folder = Path(tempfile.mkdtemp(prefix=f"{name.replace('/', '-')}-", dir=top))
        agent_install.link(agents[name], installed, folder / "bin")
        driver = sys.executable, Path(__file__).with_name("drive_agent.py")
        words = name, folder, arguments.prefill_seconds, arguments.pack, *flags
        command = list(map(str, [*isolation.UNSHARE, *driver, *words]))
        environment = {"PATH": isolation.SYSTEM_PATH, "HOME": str(folder)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        version = agent_install.installed_version(agents[name], installed)
        outcome = f"FAILED\n{done.stderr}" if done.returncode else done.stdout.strip()
        print(f"{name} {version}: {outcome}", flush=True)
        return not done.returncode

    # Held prefills are idle, so they can share the time.
    at_once = len(names) if arguments.prefill_seconds else 1
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(at_once) as pool:
        top = (arguments.keep or Path(scratch)).absolute()
        top.mkdir(parents=True, exist_ok=True)
        passed = list(pool.map(passes, names))
    if not all(passed):
        raise SystemExit(f"{passed.count(False)} of {len(names)} cases failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("pack", type=Path)
    add("source", nargs="?", help="the Hugging Face id or the folder that it was made from")
    add("--only", choices=AGENTS + CLIENTS, nargs="+", help="[default: all with a folder given]")
    add("--agents", type=Path, help="the folder to install the coding agents in")
    add("--latest", action="store_true", help="install their newest versions, not the pinned ones")
    add("--prefill-seconds", type=float, default=0, help="hold each agent's first prefill so long")
    add("--keep", type=Path, help="a folder for the agents' logs and prompts")
    add("--bin", type=Path, help="the bin of the other clients' environment")
    add("--text", type=Path, help="English prose, a paragraph a line, for lm-eval")
    add("--examples", type=int, default=50, help="of schemathesis, for each route")
    arguments, flags = parser.parse_known_args()
    chosen = arguments.only or AGENTS * bool(arguments.agents) + CLIENTS * bool(arguments.bin)
    agents = [name for name in chosen if name in AGENTS]
    libraries = [name for name in chosen if name in CLIENTS]
    if not chosen:
        parser.error("Give --agents, --bin or both.")
    if agents and not arguments.agents:
        parser.error(f"{agents[0]} needs --agents.")
    if libraries and not (arguments.bin and arguments.source):
        parser.error(f"{libraries[0]} needs --bin, and the pack's source.")
    if "lm-eval" in chosen and not arguments.text:
        parser.error("lm-eval needs --text, such as WikiText-2's test set.")
    if agents:
        check_agents(arguments, agents, flags)
    if libraries:
        check_libraries(arguments, libraries, flags)


if __name__ == "__main__":
    main()
