"""Conversions on real dask worker processes, on loopback."""

import os
import signal
import socket

import pytest
from distributed import LocalCluster

from ktconvert.packing import cluster as clustering
from tiny_models import contents

FLAGS = ["--calibration-tokens", 700, "--parity", "off"]


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 2}
    with LocalCluster(n_workers=2, processes=True, **options) as started:
        yield started


def convert(command, source, target, *flags):
    outcome = command("ktconvert", source, "--to", target, *FLAGS, "-o", "pack", "--force", *flags)
    assert outcome.status == 0, outcome.err
    return contents(type(source)("pack"))


def test_the_bytes_are_the_same_at_any_worker_count_even_if_one_is_killed(
    command, tiny, cluster, monkeypatch
):
    source, remote = tiny("deepseek_v3+mtp")[1], ["--cluster", cluster.scheduler_address]
    expected = {target: convert(command, source, target) for target in ("amxint8", "amxint4")}
    monkeypatch.setattr(clustering, "_RUN_TASKS", 2)
    for target, files in expected.items():
        assert convert(command, source, target, *remote) == files

    victim, runs, killed = cluster.workers[0].pid, clustering._runs, []

    def runs_with_a_death(tasks):
        for number, run in enumerate(runs(tasks)):
            if number == 3 and type(run[0]).__name__ == "RoundExpert" and not killed:
                killed.append(os.kill(victim, signal.SIGKILL))
            yield run

    monkeypatch.setattr(clustering, "_runs", runs_with_a_death)
    assert convert(command, source, "amxint4", *remote) == expected["amxint4"]
    assert killed

    cluster.scale(1)
    assert convert(command, source, "amxint4", *remote) == expected["amxint4"]


def test_workers_use_the_widths_that_were_measured(command, tiny, cluster, tmp_path):
    arguments = "ktconvert", tiny("granitemoe")[1], "--size", "500KB", *FLAGS, "-o"
    assert command(*arguments, "here").status == 0
    assert command(*arguments, "there", "--cluster", cluster.scheduler_address).status == 0
    assert contents(tmp_path / "there") == contents(tmp_path / "here")


def test_a_workers_complaint_reaches_the_user(refused, source, cluster, monkeypatch):
    arguments = ["ktconvert", source, "--to", "bf16", "--cluster", cluster.scheduler_address]
    site = clustering.Site
    for change, word in (
        ({"version": "0"}, "Install the same"),
        ({"source": "/no/such"}, "cannot see"),
    ):

        def attach(self, given, change=change):
            self._site = site(**vars(given) | change)

        monkeypatch.setattr(clustering.Cluster, "attach", attach)
        refused(arguments, word)


def test_no_scheduler(refused, source, monkeypatch):
    monkeypatch.setattr(clustering, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        refused(
            ["ktconvert", source, "--to", "bf16", "--cluster", address], address, "dask scheduler"
        )
