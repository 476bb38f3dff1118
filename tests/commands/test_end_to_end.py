"""The commands as people use them."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.request

import numpy as np
import openai
import pytest
import safetensors.torch
import torch
import transformers

import ktconvert
import ktrt
from ktrt import loading
from parity.figures import assert_agrees
from real_models import GRANITE, SMOLLM


@contextlib.contextmanager
def serving(*arguments):
    command = [sys.executable, "-m", "ktrt", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = []
            for line in process.stderr:
                lines.append(line)
                if address := re.search(r"at (http://\S+)/v1", line):
                    break
            assert address, lines
            yield process, address[1]
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_the_openai_client_gets_answers_from_granite(granite):
    with serving(granite) as (process, address):
        client = openai.OpenAI(base_url=f"{address}/v1", api_key="none")
        assert urllib.request.urlopen(f"{address}/health").status == 200
        assert [model.id for model in client.models.list()] == [GRANITE]

        def chat(question, **options):
            messages = [{"role": "user", "content": question}]
            return client.chat.completions.create(
                model=GRANITE,
                messages=messages,
                temperature=0,
                max_tokens=40,
                **options,
            )

        question = "What is the capital of France? Answer in one word."
        reply = chat(question)
        assert "Paris" in reply.choices[0].message.content
        assert reply.choices[0].finish_reason == "stop"
        expected = transformers.AutoTokenizer.from_pretrained(GRANITE).apply_chat_template(
            [{"role": "user", "content": question}],
            add_generation_prompt=True,
        )
        assert reply.usage.prompt_tokens == len(expected["input_ids"])

        question = "请用中文回答：中国的首都是哪里？"
        streamed = "".join(
            chunk.choices[0].delta.content or "" for chunk in chat(question, stream=True)
        )
        assert streamed == chat(question).choices[0].message.content
        assert "北京" in streamed
        assert "\ufffd" not in streamed

        counted = client.completions.create(
            model=GRANITE, prompt="1, 2, 3, 4,", temperature=0, stop=["8"]
        )
        assert counted.choices[0].text == " 5, 6, 7, "

        with open(f"/proc/{process.pid}/maps") as maps:
            mapped = maps.read()
        assert str(granite / "layer-000.safetensors") in mapped
        assert "torch" not in mapped


def test_transformers_confirms_granites_report(granite):
    assert assert_agrees(granite, GRANITE)["verdict"] == "pass"


def test_convert_inspect_verify_run(command, source, tiny, tmp_path):
    converted = command("ktconvert", "model", "--to", "AMXINT8", "--allow-high-perplexity")
    assert (converted.status, converted.out) == (0, "model-amxint8\n")
    assert "KL divergence" in converted.err

    count = sum(weight.numel() for weight in tiny("granitemoe")[0].parameters())
    for place, kind in (("model", "source"), ("model-amxint8", "pack")):
        facts = json.loads(command("ktconvert", "inspect", place, "--json").out)
        assert (facts["kind"], facts["parameters"], facts["experts"]) == (kind, count, 6)
        assert "6, of which a token uses 2" in command("ktconvert", "inspect", place).out

    shutil.rmtree(source)
    assert "The probe passes" in command("ktconvert", "verify", "model-amxint8").out
    answer = command(
        "ktrt", "run", "model-amxint8", "--prompt", "hi", "--max-tokens", 9, "--seed", 1
    )
    with ktrt.load(tmp_path / "model-amxint8") as model:
        assert answer.out == "".join(model.generate("<user>hi<end><assistant>", 9, seed=1)) + "\n"


def test_generate_matches_transformers(tiny, tiny_pack):
    model, folder = tiny("llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer("Grüße 世界", return_tensors="pt")["input_ids"]
    with torch.inference_mode():
        reply = model.generate(ids, max_new_tokens=10)[0, ids.shape[1] :]
    with ktrt.load(tiny_pack("llama", "bf16")) as loaded:
        found = "".join(loaded.generate("Grüße 世界", max_tokens=10, temperature=0))
    assert found == tokenizer.decode(reply, skip_special_tokens=True)


def test_a_hub_id_is_converted_once_into_the_cache(command, quick_cache):
    arguments = ["ktrt", "run", SMOLLM, "--cache-dir", "cache", "--max-tokens", 3]
    arguments += ["--prompt", "The capital of Italy is", "--raw", "--temperature", 0]
    for _ in range(2):
        assert "Rome" in command(*arguments).out
    assert quick_cache.looks == 1


def test_a_child_converts_a_source_and_checks_its_parity(command, source, tmp_path):
    arguments = ["ktrt", "run", source, "--cache-dir", "cache", "--prompt", "a", "--max-tokens", 1]
    assert "own perplexity" in command(*arguments).err
    [manifest] = tmp_path.glob("cache/*/manifest.json")
    written = manifest.stat().st_mtime_ns
    assert command(*arguments, "--skip-checks").status == 0
    assert manifest.stat().st_mtime_ns == written


def test_bench_reports_rates_limits_and_a_profile(command, pack):
    arguments = [
        "ktrt",
        "bench",
        pack,
        "--prompt-tokens",
        40,
        "--new-tokens",
        5,
        "--depth",
        70,
        "--profile",
    ]
    result = json.loads(command(*arguments, "--json", "--threads", 1).out)
    assert (result["threads"], result["depth"]) == (1, 70)
    for phase in ("prefill", "decode"):
        stages = result["seconds_per_token"][phase]
        assert {"attention", "experts down", "linear head"} <= stages.keys()
        assert sum(stages.values()) > 0
    assert "of the int8 peak" in command(*arguments, "--batch", 3).out


def test_a_program_may_end_in_the_middle_of_a_reply(pack):
    script = (
        "import sys, ktrt;"
        "reply = ktrt.load(sys.argv[1]).generate('a', ignore_eos=True); next(reply)"
    )
    done = subprocess.run([sys.executable, "-c", script, pack], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_folder_of_the_hub_cache_keeps_its_models_name(command, source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "models--owner--tiny-1b/snapshots" / ("ab" * 20))
    assert command("ktconvert", folder, "--to", "bf16", "--parity", "off").out == "tiny-1b-bf16\n"
    with ktrt.load(tmp_path / "tiny-1b-bf16") as model:
        assert model.name == "owner/tiny-1b"


def test_too_many_threads_get_a_notice(command, pack):
    outcome = command("ktrt", "run", pack, "--prompt", "hi", "--max-tokens", 1, "--threads", 4000)
    assert outcome.status == 0
    assert "threads, not 4000" in outcome.err


def test_a_pack_larger_than_memory_still_runs(command, pack, monkeypatch):
    arguments = ["ktrt", "run", pack, "--prompt", "hi", "--max-tokens", 5, "--seed", 1]
    expected = command(*arguments, "--huge-pages").out
    monkeypatch.setattr(loading, "usable_memory", lambda: 1000)
    paged = command(*arguments)
    assert (paged.status, paged.out) == (0, expected)
    assert "larger than memory" in paged.err
    assert command(*arguments, "--mlock").status == 2


def test_mlock_locks_the_weights(pack):
    with serving(pack, "--mlock") as (process, _), open(f"/proc/{process.pid}/status") as status:
        locked = int(re.search(r"VmLck:\s+(\d+) kB", status.read())[1]) * 1024
    tensors = (safetensors.torch.load_file(path).values() for path in pack.glob("*.safetensors"))
    assert locked >= sum(tensor.nbytes for own in tensors for tensor in own)


def test_replacing_a_pack_does_not_disturb_a_model_that_maps_it(source, pack):
    with ktrt.load(pack) as model:
        before = model.logits([1, 2, 3])
        ktconvert.convert(source, "bf16", pack, parity=False, force=True)
        assert np.array_equal(model.logits([1, 2, 3]), before)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them(source, tiny_pack, tmp_path, encoding):
    config = source / "config.json"
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode(encoding))
    linked = tmp_path / "my 模型"
    linked.mkdir()
    for file in source.iterdir():
        os.symlink(file, linked / file.name)
    pack = ktconvert.convert(linked, output=tmp_path / "输出 a" / "b", parity=False)
    for file in tiny_pack().glob("*.safetensors"):
        assert (pack / file.name).read_bytes() == file.read_bytes()
