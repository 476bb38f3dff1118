"""`ktrt doctor` passes a sound machine and pack, and names each fault that is planted."""

import os
import signal

import pytest

from ktrt import _native
from ktrt.backends.native.runner import NativeRunner
from ktrt.commands import doctor
from tiny_models import edit_json

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def failures(outcome):
    assert outcome.status == 1
    return [line for line in outcome.out.splitlines() if line.startswith("FAIL")]


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr(doctor, "_check_kernels", lambda _: "")


def test_with_no_pack_it_runs_each_kernel(command):
    outcome = command("ktrt", "doctor")
    assert outcome.status == 0
    for name in _native.usable_kernels()[1:]:
        assert f"ok    {name} kernels: 7 encodings match" in outcome.out


@pytest.mark.parametrize("kind", ["granitemoe", "qwen3_next", "glm_moe_dsa"])
def test_a_sound_pack(command, tiny_pack, no_kernels, kind):
    outcome = command("ktrt", "doctor", tiny_pack(kind), "--chunked-prefill-size", 130)
    assert outcome.status == 0, outcome.out
    assert "steps of 1 to 130" in outcome.out


def test_a_wrong_kernel(command, monkeypatch):
    product, last = doctor._product, _native.usable_kernels()[-1]

    def wrong_at_17(kernels, matrix, x, outputs):
        return product(kernels, matrix, x, outputs) * (
            1.1 if (kernels, len(x)) == (last, 17) else 1
        )

    monkeypatch.setattr(doctor, "_product", wrong_at_17)
    [line] = failures(command("ktrt", "doctor"))
    assert all(word in line for word in (last, "17 rows", "KTRT_ISA"))


@pytest.mark.parametrize(
    ("fault", "word"), [("crash", "SIGSEGV"), ("slip", "how the prompt is cut")]
)
def test_a_fault_at_one_size_of_step(command, pack, monkeypatch, no_kernels, fault, word):
    run = NativeRunner.run

    def faulty(self, tokens, spans):
        if len(tokens) == 511 and fault == "crash":
            signal.signal(signal.SIGSEGV, signal.SIG_DFL)
            os.kill(os.getpid(), signal.SIGSEGV)
        return run(self, tokens[::-1] if len(tokens) == 511 else tokens, spans)

    monkeypatch.setattr(NativeRunner, "run", faulty)
    monkeypatch.setattr(doctor, "_COMPARED_TOKENS", 1)
    [line] = failures(command("ktrt", "doctor", pack))
    assert "Prefill" in line
    assert word in line


def test_a_damaged_pack_on_a_small_machine(command, refused, pack, monkeypatch, no_kernels):
    manifest = (pack / "manifest.json").read_bytes()
    edit_json(pack / "manifest.json", lambda fields: fields["config"].update(logits_scaling=1))
    (pack / "tokenizer.json").write_text("{}")
    monkeypatch.setattr(doctor, "usable_memory", lambda: 1000)
    memory, checksums, probe = failures(command("ktrt", "doctor", pack))
    assert "paged from disk" in memory
    assert "manifest.json does not match its checksum" in checksums
    assert "the head" in probe
    (pack / "manifest.json").write_bytes(manifest)
    assert "tokenizer.json is damaged" in failures(command("ktrt", "doctor", pack))[1]
    refused(["ktrt", "doctor", "nowhere"], "not a folder")
