"""`--prompt-cache-dir`: prefixes outlive eviction and restarts, and no file can change a reply."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import serving
from hypothesis import given, settings
from hypothesis import strategies as st

import ktrt
from engines import submit
from ktrt.kv_cache.folder import Folder, Key
from ktrt.kv_cache.tier import DiskTier
from ktrt.ops import FULL
from tiny_models import random_tokens

PROMPT = random_tokens(270)  # Four whole pages.


def turn(engine, prompt=PROMPT, new=4):
    request, wait = submit(engine, prompt, new, logprobs=2)
    return wait(), request.cached_tokens


def entries(folder):
    return sorted(folder.glob("*/*-*.ktkv"))


def key(page, name="a"):
    return Key(FULL, page, f"{name}{page}".encode())


@pytest.fixture
def restart(load, tiny_pack, tmp_path):
    """Answers in an engine of its own."""

    def answer(prompt=PROMPT, new=4, pack=("granitemoe",), **options):
        engine = load(tiny_pack(*pack), prompt_cache_dir=tmp_path / "kept", **options)
        result = turn(engine, prompt, new)
        engine.close()
        return result

    return answer


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("granitemoe", {"kv_cache_dtype": "int8"}),
        ("glm_moe_dsa", {}),
        ("qwen3-window", {}),
        ("qwen4_exp", {}),
        ("deepseek_v4", {}),
        ("glm5_next", {}),
        ("minimax_m3", {}),
        ("gemma4", {}),
        ("qwen3_next+mtp", {"speculative": "mtp"}),
    ],
)
def test_a_prompt_and_its_reply_outlive_a_restart(restart, load, tiny_pack, kind, options):
    first, cached = restart(new=60, pack=[kind], **options)
    assert cached == 0
    longer = [*PROMPT, *(token.id for token in first), 7]
    plain = load(tiny_pack(kind), **options)
    turn(plain, new=60)
    assert restart(longer, pack=[kind], **options) == (turn(plain, longer)[0], 320)
    assert restart(new=60, pack=[kind], **options) == (first, 256)


@pytest.mark.parametrize("kind", ["granitemoe", "qwen3-window", "qwen3_next"])
def test_a_prompt_outlives_its_eviction(load, tiny_pack, tmp_path, kind):
    sizes = {"max_total_tokens": 320, "max_running_requests": 1}
    engine = load(tiny_pack(kind), prompt_cache_dir=tmp_path, **sizes)
    first, _ = turn(engine)
    turn(engine, random_tokens(300, 1))
    assert turn(engine) == (first, 256)


def test_another_pack_cache_type_instruction_set_or_release_shares_nothing(restart, monkeypatch):
    restart()
    assert restart(kv_cache_dtype="int8")[1] == 0
    assert restart(pack=("granitemoe", "bf16"))[1] == 0
    assert restart(skip_checks=True)[1] == 0
    assert restart(threads=1, chunked_prefill_size=50)[1] == 256
    with monkeypatch.context() as patch:
        patch.setenv("KTRT_ISA", "scalar")
        assert restart()[1] == 0
    monkeypatch.setattr("ktrt.prompt_cache.version", lambda _: "99")
    assert restart()[1] == 0


@pytest.mark.parametrize("kind", ["granitemoe", "qwen3_next"])
@pytest.mark.parametrize("damage", ["flipped", "truncated", "swapped", "deleted"])
def test_a_damaged_file_is_computed_and_saved_again(restart, tmp_path, kind, damage):
    first, _ = restart(pack=[kind])
    files = entries(tmp_path / "kept")
    content = (third := files[2]).read_bytes()
    flipped = content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
    contents = {"flipped": flipped, "truncated": content[:-1], "swapped": files[1].read_bytes()}
    if damage in contents:
        third.write_bytes(contents[damage])
    else:
        third.unlink()
    assert restart(pack=[kind]) == (first, 128 if kind == "granitemoe" else 0)
    assert restart(pack=[kind]) == (first, 256)


def test_a_full_disk_fails_no_request(restart, tmp_path, monkeypatch, caplog):
    first, _ = restart(PROMPT[:140])

    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "utime", no_space)
    assert restart()[1] == 128
    assert restart(PROMPT[:140]) == (first, 128)
    assert caplog.text.count("not saved: No space left on device") == 1
    assert len(list((tmp_path / "kept/ktrt-prompts").iterdir())) == 3  # Two pages, and their sum.


def test_a_stuck_disk_holds_up_no_request(load, tiny_pack, tmp_path, monkeypatch):
    unstuck, write = threading.Event(), Folder.write
    monkeypatch.setattr(Folder, "write", lambda *given: unstuck.wait(60) and write(*given))
    engine = load(tiny_pack(), prompt_cache_dir=tmp_path, max_total_tokens=320)
    try:
        first, _ = turn(engine)
        turn(engine, random_tokens(300, 1))
        assert turn(engine) == (first, 256)
        assert not entries(tmp_path)
    finally:
        unstuck.set()
    engine.close()
    assert len(entries(tmp_path)) == 8


def test_evicted_blocks_wait_in_bounded_memory(tmp_path):
    class Blocks:
        def export_block(self, kind, block):
            yield bytes([block]) * 100

    folder, unstuck = Folder(tmp_path, b"", 10**6), threading.Event()
    folder.tidy = lambda: unstuck.wait(60)
    tier = DiskTier(folder, [Blocks()], 1, spill_bytes=300)
    for page in range(9):
        tier.save(key(page), page, 1, replaces=True)
        tier.release(FULL, key(page).prefix)
    unstuck.set()
    tier.close()
    assert [page for page in range(9) if key(page) in folder] == [0, 1, 2]
    assert folder.read(key(2)) == [b"\2" * 100]


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.text("ab", min_size=1, max_size=9), min_size=1, max_size=8), st.integers(1, 12))
def test_prefixes_outlive_their_tails_within_the_limit(tmp_path_factory, prompts, room):
    """Each letter is a page, and two servers take turns."""
    parent, limit = tmp_path_factory.mktemp("limit"), room * 1100
    folders, seen = [Folder(parent, b"", limit) for _ in range(2)], set()
    for used, prompt in enumerate(prompts, 1):
        folder = folders[used % 2]
        keys = [Key(FULL, at, prompt[: at + 1].encode()) for at in range(len(prompt))]
        for each in keys:
            if not folder.touch(each, used * 10**9):
                folder.write(each, [bytes(1000)], used * 10**9)
            assert sum(file.stat().st_size for file in entries(parent)) <= limit
        seen |= set(keys)
        kept = {each.prefix for each in seen if each in folder}
        assert all(prefix[:-1] in kept for prefix in kept if prefix[:-1])
        assert all(each in folder for each in keys[:room])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.binary(max_size=40), min_size=1, max_size=4), st.integers(0, 99))
def test_any_changed_bit_or_length_is_a_miss(tmp_path_factory, parts, seed):
    folder, noise = (
        Folder(parent := tmp_path_factory.mktemp("bits"), b"", 9999),
        random.Random(seed),
    )
    folder.write(key(0), parts, 1)
    assert folder.read(key(0)) == parts
    [file] = entries(parent)
    content = bytearray(sound := file.read_bytes())
    content[noise.randrange(len(content))] ^= 1 << noise.randrange(8)
    for damaged in content, sound[: noise.randrange(len(sound))], sound + b"\0":
        file.write_bytes(damaged)
        assert folder.read(key(0)) is None


def test_two_writers_at_once_keep_the_limit_and_read_only_whole_blocks(tmp_path):
    def work(seed):
        folder, noise = Folder(tmp_path, b"", 50_000), random.Random(seed)
        for used in range(1, 150):
            page = noise.randrange(30)
            folder.write(key(page), [bytes([page]) * 5000], used)
            page = noise.randrange(30)
            assert folder.read(key(page)) in (None, [bytes([page]) * 5000])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))
    assert 0 < sum(file.stat().st_size for file in entries(tmp_path)) <= 50_000


def test_a_kill_during_a_write_loses_only_that_entry(tmp_path):
    program = """
import os, pathlib, sys
from ktrt.kv_cache.folder import Folder, Key
from ktrt.ops import FULL
folder = Folder(pathlib.Path(sys.argv[1]), b"", 9999)
folder.write(Key(FULL, 0, b"a0"), [b"first"], 1)
os.utime = lambda *_, **__: os.kill(os.getpid(), 9)
folder.write(Key(FULL, 1, b"a1"), [b"second"], 1)
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path]).returncode == -signal.SIGKILL
    folder = Folder(tmp_path, b"", 9999)
    assert len(list(folder.path.iterdir())) == 3
    folder.tidy()
    assert len(list(folder.path.iterdir())) == 2
    assert [folder.read(key(0)), folder.read(key(1))] == [[b"first"], None]


def test_files_are_private_and_others_are_left_alone(tmp_path):
    folder = Folder(parent := tmp_path / "new", b"", 9999)
    shutil.rmtree(parent)
    folder.write(key(0), [bytes(99)], 1)
    assert {path.stat().st_mode & 0o777 for path in (parent, folder.path)} == {0o700}
    assert {path.stat().st_mode & 0o777 for path in folder.path.iterdir()} == {0o600}
    theirs = [parent / "notes.txt", folder.path / "notes.ktkv"]
    for path in theirs:
        path.write_text("mine")
    Folder(parent, b"", 1).tidy()
    assert not entries(parent)
    assert [path.read_text() for path in theirs] == ["mine", "mine"]


def test_bad_options_are_refused(refused, tmp_path):
    (tmp_path / "file").touch()
    run = ["ktrt", "run", "no-pack", "--prompt=a"]
    refused([*run, "--prompt-cache-dir=file"], "file", "not a folder", "--prompt-cache-dir")
    refused([*run, "--prompt-cache-dir="], "must be a folder")
    refused([*run, "--prompt-cache-size=1G"], "needs --prompt-cache-dir")
    refused([*run, "--prompt-cache-dir=a", "--prompt-cache-size=lots"], "is not a size")
    refused(["ktrt", "serve", "no-pack", "--prompt-cache-dir=a", "--prefix-cache-size=0"], "Leave")
    with pytest.raises(ktrt.InputError, match="16G"):
        ktrt.load("no-pack", prompt_cache_dir=tmp_path, prompt_cache_size=-1)


def test_a_server_saves_what_python_then_reads(tiny_pack, tmp_path):
    (config := tmp_path / "ktrt.yaml").write_text(
        f"prompt-cache-dir: {tmp_path}\nprompt-cache-size: 1G\ndevice: cpu"
    )
    body = {"prompt": PROMPT, "max_tokens": 1}
    with serving.serve(tiny_pack(), "--config", config) as (_, address):
        assert json.load(serving.post(f"{address}/completions", body))["timings"]["cache_n"] == 0
    with ktrt.load(tiny_pack(), "cpu", prompt_cache_dir=tmp_path, prompt_cache_size="1G") as model:
        assert turn(model._pipeline.engine)[1] == 256
