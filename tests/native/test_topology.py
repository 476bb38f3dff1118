"""Described machines: what is read from them, where threads sit, and which node owns each page."""

import math
import mmap
import re

import numpy as np
import pytest

import ktrt
from ktformats.reader import Pack
from ktrt.backends.native.device import Device
from ktrt.backends.native.numa import NodeCopies
from ktrt.backends.native.runner import NativeRunner
from ktrt.backends.native.topology import Cpu, Topology, usable_memory
from ktrt.models import model_of
from ktrt.ops import Span
from tiny_models import random_tokens


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content + "\n")
    return root


def machine(root, nodes, cores_each=4, allowed=None):
    """Linux numbers all first threads, and then their siblings. Node numbers may have gaps."""
    cores = nodes * cores_each
    files = {"sys/devices/system/node/node99/cpulist": ""}  # Memory alone.
    for node in range(nodes):
        first, last = node * cores_each, (node + 1) * cores_each - 1
        listed = f"{first}-{last},{first + cores}-{last + cores}"
        files[f"sys/devices/system/node/node{2 * node}/cpulist"] = listed
    for cpu in range(2 * cores):
        siblings = f"{cpu % cores},{cpu % cores + cores}"
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = siblings
    return Topology.read(write(root, files), allowed or range(2 * cores))


def test_threads_go_to_every_node_and_to_cores_before_siblings(tmp_path):
    topology = machine(tmp_path, 2)
    assert (topology.default_threads, topology.most_threads) == (8, 16)
    assert [(s.node, s.number) for s in topology.worker_cpus(3)] == [(0, 0), (0, 1), (2, 4)]
    assert [s.number for s in topology.worker_cpus(10)] == [0, 1, 2, 3, 8, 4, 5, 6, 7, 12]


def test_an_affinity_mask_is_respected(tmp_path):
    topology = machine(tmp_path, 2, allowed=[1, 9, 14])
    assert topology.default_threads == 2
    assert [(s.node, s.number) for s in topology.worker_cpus(2)] == [(0, 1), (2, 14)]


@pytest.mark.parametrize(
    ("files", "quota", "threads"),
    [
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/b/cpu.max": "max 100000"}, math.inf, 8),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, 2.5, 2),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "50000 100000"}, 0.5, 1),
        (
            {
                "proc/self/cgroup": "5:memory:/x\n3:cpu,cpuacct:/docker/hidden",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            3,
            3,
        ),
    ],
)
def test_a_cgroup_quota_limits_the_threads(tmp_path, files, quota, threads):
    topology = machine(write(tmp_path, files), 2)
    assert (topology.quota, topology.default_threads) == (quota, threads)


def test_a_cgroup_limits_the_memory(tmp_path):
    files = {"proc/self/cgroup": "0::/a", "sys/fs/cgroup/a/memory.max": "max"}
    assert usable_memory(write(tmp_path, files | {"sys/fs/cgroup/memory.max": "12345"})) == 12345


@pytest.mark.parametrize("target", ["amxint8", "amxint4"])
@pytest.mark.parametrize(("nodes", "threads"), [(1, 5), (2, 8), (3, 13), (8, 8), (8, 100)])
def test_one_pack_gives_the_same_bits_on_any_topology(tmp_path, tiny_pack, target, nodes, threads):
    pack, tokens = Pack(tiny_pack("granitemoe", target)), random_tokens(301)

    def logits(device):
        runner = NativeRunner(device, pack, model_of(pack), 300, 5)
        prefill = runner.run(tokens[:300], [Span(0, 300, 300, range(5))]).copy()
        return np.vstack([prefill, runner.run(tokens[300:], [Span(300, 1, 1, range(5))])])

    device = Device(threads, machine(tmp_path, nodes))
    assert len(device.nodes) == nodes
    assert np.array_equal(logits(device), logits(Device(1)))


@pytest.mark.parametrize("nodes", [1, 2, 3, 8])
@pytest.mark.parametrize("width", [768, 2560, 48])
def test_each_node_owns_an_even_slice_of_every_expert(tmp_path, nodes, width):
    experts, inputs, panels = 3, 256, width // 16  # A panel is one page of 4,096 bytes.
    codes = np.random.default_rng(width).integers(0, 256, (experts, width, inputs), np.uint8)
    copy = np.frombuffer(mmap.mmap(-1, codes.nbytes), np.uint8)
    device = Device(2 * nodes, machine(tmp_path, nodes))
    owned = device.machine.copy_to_nodes(codes, copy, 4096, panels)
    assert np.array_equal(copy, codes.ravel())
    assert sum(owned) == codes.nbytes
    assert {size / experts / 4096 for size in owned} <= {panels // nodes, math.ceil(panels / nodes)}


@pytest.mark.parametrize(
    ("kind", "target"),
    [("deepseek_v32+mtp", "amxint4"), ("qwen4_exp", "bf16"), ("llama", "marlin")],
)
def test_two_nodes_run_from_copies_and_say_that_one_got_none(
    tmp_path, tiny_pack, monkeypatch, capsys, kind, target
):
    path, tokens = tiny_pack(kind, target), random_tokens(70)
    with ktrt.load(path) as model:
        expected = model.logits(tokens)
    assert "NUMA" not in capsys.readouterr().err
    topology = machine(tmp_path, 2, 2)
    elsewhere = [Cpu(cpu.number, 500 * cpu.node, cpu.sibling) for cpu in topology.cpus]
    monkeypatch.setattr(Topology, "read", lambda: Topology(tuple(elsewhere)))
    monkeypatch.setattr(Device, "pin_calling_thread", lambda _: None)
    with ktrt.load(path) as model:
        assert np.array_equal(model.logits(tokens), expected)
    assert "NUMA placement " in capsys.readouterr().err


def test_copies_replace_the_mapping_and_are_compared_with_the_systems_count(tmp_path, tiny_pack):
    pack, name = Pack(tiny_pack("llama")), "layers.0.mlp.down"
    mapped = pack.parts(name)["codes"]
    copies = NodeCopies(pack, Device(4, machine(tmp_path, 2)), [name])
    copies.copy(name)
    copy = pack.parts(name)["codes"]
    assert np.array_equal(copy, mapped)
    assert not np.shares_memory(copy, mapped)

    def report(counts):
        start = copy.ctypes.data - (1 << 20)
        files = {"maps": f"1000-2000 r--p 0 0:0 0 /a b\n{start:x}-{start + (2 << 20):x} rw-p 0"}
        files["numa_maps"] = f"1000 default file=/a N2=999\n{start:x} default anon=9 {counts}"
        return copies.report(write(tmp_path, files))

    pages = copies.nbytes // mmap.PAGESIZE
    assert report(f"N0={pages // 2 + 1} N2={pages // 2 + 1}") == (
        "Weights: 50% on node 0, 50% on node 2."
    )
    assert re.match(
        r"NUMA placement failed for at least [45]\d% .* 100% on node 0", report("N0=99")
    )
    assert "could not be checked" in copies.report(tmp_path / "absent")


def test_weights_that_cannot_be_copied_stay_mapped(tmp_path, tiny_pack, monkeypatch, capsys):
    path, topology = tiny_pack(), machine(tmp_path, 2, 1)
    monkeypatch.setattr(Topology, "read", lambda: topology)
    monkeypatch.setattr("ktrt.loading.free_memory", lambda: (0, 4096))
    with ktrt.load(path) as model:
        assert np.isfinite(model.logits([1, 2])).all()
    assert "NUMA placement failed" in capsys.readouterr().err
