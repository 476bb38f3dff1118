"""Described machines: what is read from them, where threads sit, and which node owns each page."""

import math
from collections import Counter

import numpy as np
import pytest

from ktformats.reader import Pack
from ktrt import _native
from ktrt.backends.native import residency
from ktrt.backends.native.device import Device
from ktrt.backends.native.runner import NativeRunner
from ktrt.backends.native.topology import Topology, usable_memory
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
    memory = np.ones(experts * width * inputs + 4096, np.uint8)
    codes = memory[-memory.ctypes.data % 4096 :][: experts * width * inputs]
    scales = np.ones(experts * width, np.float32)
    matrix = _native.Matrix(
        _native.Encoding.int8, experts, width, inputs, 128, codes, scales, None, None, None
    )
    device = Device(2 * nodes, machine(tmp_path, nodes))
    owned = Counter()
    for (node, _), count in device.machine.place(matrix, device.nodes, False).items():
        owned[node] += count
    assert owned.total() == experts * panels
    for node in device.nodes:
        assert owned[node] / experts in (panels // nodes, math.ceil(panels / nodes))


def test_moving_pages_to_a_node_that_is_not_there_is_harmless_and_reported(tmp_path, tiny_pack):
    pack = Pack(tiny_pack())
    residency.read_ahead(pack, 2, False, lambda _: None)
    device = Device(2, machine(tmp_path, 2))
    device.nodes[1] = 1000
    placement = residency.place(pack, device, move=True)
    assert {wanted for wanted, _ in placement.pages} == {0, 1000}
    assert 1000 not in {found for _, found in placement.pages}
    residency.read_ahead(pack, 2, True, lambda _: None)


def test_the_placement_report():
    pages = Counter({(0, 0): 50, (1, 1): 30, (1, 0): 15, (1, -1): 5})
    assert str(residency.Placement(pages)) == (
        "5% unknown or not in memory, 65% on node 0, 30% on node 1; 80% on the node that reads them"
    )
