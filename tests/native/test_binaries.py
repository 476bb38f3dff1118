"""Builds and runs native/tests: plainly, under the sanitizers, and on other CPUs under qemu."""

import os
import platform
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from ktrt import _native

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
X86 = platform.machine() == "x86_64"
WHEEL_TAG = "cp{0}-cp{0}-linux_{1}".format(
    sysconfig.get_config_var("py_version_nodot"), platform.machine()
)
BUILDS = {
    "address": ["-DKT_SANITIZE=address,undefined,float-cast-overflow"],
    "thread": ["-DKT_SANITIZE=thread"],
    "arm": [
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_CXX_FLAGS=-Og",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
    ],
}


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing) or not X86, reason=f"needs x86-64 and {programs}")


def run(*command):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | {"PATH": PATH}
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout.splitlines()


def built(name, program="kernel_tests"):
    if name == "plain":  # It links the module's own objects.
        folder = ROOT / "build" / WHEEL_TAG
        assert folder.exists(), "Run `scripts/setup dev` first."
    else:
        folder = ROOT / "build/tests" / name
        configure = "cmake", "-S", ROOT / "native", "-B", folder, "-GNinja", "-DKT_MODULE=OFF"
        run(*configure, *BUILDS[name])
    # Below the tests that run beside it, whose threads spin while one of them waits for a core.
    run("nice", "cmake", "--build", folder, "-t", program, "-j", len(os.sched_getaffinity(0)))
    return folder / "tests" / program


def test_every_variant_matches_the_scalar_kernels_and_double_arithmetic():
    tested = {line.split()[0] for line in run(built("address"), "run")}
    assert tested == ({"scalar", "avx2", "avxvnni", "avx512", "amx"} if X86 else {"neon"})


def test_so_do_the_modules_own_objects():
    tested = {line.split()[0] for line in run(built("plain"), "run")}
    assert tested >= set(_native.usable_kernels()) - {"scalar"}


@pytest.mark.parametrize("build", ["address", "thread"])
def test_many_threads_on_many_nodes_give_the_same_bits(build):
    # GCC 12's ThreadSanitizer cannot map its shadow under the wide address randomization of
    # newer kernels.
    fixed_addresses = ["setarch", platform.machine(), "-R"] if build == "thread" else []
    assert run(*fixed_addresses, built(build, "thread_tests")) == ["threads"]


@needs("qemu-x86_64")
@pytest.mark.parametrize(
    ("cpu", "usable"), [("Nehalem", ["scalar"]), ("Haswell", ["scalar", "avx2"])]
)
def test_an_older_cpu_is_offered_only_what_it_can_run(cpu, usable):
    assert run("qemu-x86_64", "-cpu", cpu, built("plain"), "list") == usable


@needs("qemu-aarch64", "aarch64-linux-gnu-g++")
def test_arm_kernels_match_the_scalar_kernels():
    binary = built("arm")
    assert run("qemu-aarch64", "-cpu", "neoverse-n1", binary, "run") == ["neon native"]
    assert run("qemu-aarch64", "-cpu", "cortex-a72", binary, "list") == ["scalar"]
