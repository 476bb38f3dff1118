"""What someone without a usable compiler is told."""

import os
import shutil
import subprocess
import sys

import pytest

from native.test_binaries import PATH, ROOT


@pytest.fixture
def old_gcc(tmp_path):
    """The real GCC, claiming to be release 11."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    program = tmp_path / "old-g++"
    program.write_text(
        '#!/bin/sh\n[ "$1" != -dumpversion ] || exec echo 11\n'
        'exec g++ -w -U__GNUC__ -D__GNUC__=11 "$@"\n'
    )
    program.chmod(0o755)
    return program


def attempt(compiler, *command):
    environment = os.environ | {"PATH": PATH, "CXX": str(compiler), "PYTHON": sys.executable}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    return done.returncode, " ".join(done.stderr.split())


def test_setup_refuses_before_it_installs_anything(old_gcc, tmp_path):
    checkout = tmp_path / "checkout"
    for folder in ("scripts", "native"):
        (checkout / folder).mkdir(parents=True)
    for file in ("scripts/setup", "pyproject.toml"):
        shutil.copy(ROOT / file, checkout / file)
    for compiler, cause in (("absent-g++", "'absent-g++' was not found"), (old_gcc, "is 11")):
        status, said = attempt(compiler, checkout / "scripts/setup")
        assert status == 2
        assert cause in said
        assert "apt install g++-12" in said
    assert not (checkout / ".venv").exists()


def test_the_build_refuses_and_then_accepts_a_better_compiler(old_gcc, tmp_path):
    configure = "cmake", "-S", ROOT / "native", "-B", tmp_path / "b", "-GNinja", "-DKT_MODULE=OFF"
    for compiler, cause in (("absent-g++", "found no C++ compiler"), (old_gcc, "old-g++ is 11")):
        status, said = attempt(compiler, *configure)
        assert status == 1
        assert cause in said
        assert "apt install g++-12" in said
    assert attempt(os.environ.get("CXX", "c++"), *configure)[0] == 0
