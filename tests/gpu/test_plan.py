"""What goes where."""

import dataclasses
import gc
import json

import numpy as np
import pytest
import torch

import ktconvert
import ktrt
from ktformats.reader import Pack
from ktformats.storage import Grouping, Storage
from ktrt.backends.gpu import fallbacks
from ktrt.backends.hybrid.placed import Placed
from ktrt.backends.hybrid.plan import Plan, PlanOptions
from ktrt.backends.native.device import Device
from ktrt.models import model_of
from pretend_device import KIND, PretendTensor

OPTIONS = PlanOptions(64, 256, True, 256, max_running=2, experts=None, threshold=64)
# granitemoe's gate, up and down in int8, each padded to 128 by 128, with 128 scales.
EXPERT_BYTES = 3 * (128 * 128 + 4 * 128)
COUNTS = {0: [1, 50, 2, 40, 3, 4], 1: [16, 17, 18, 19, 15, 15]}


def plan_of(path, *free, counts=None, **options):
    pack = Pack(path)
    if counts:
        pack.routing_counts = lambda: counts
    devices = {torch.device(KIND, index): size for index, size in enumerate(free)}
    return Plan(pack, model_of(pack), devices, dataclasses.replace(OPTIONS, **options))


def room_for(path, experts):
    """The free memory that holds everything else and that many."""
    free = 1 << 30
    for _ in range(6):  # The reserve is a share of it.
        free -= plan_of(path, free, experts=0).parts[0].left - int((experts + 0.5) * EXPERT_BYTES)
    return free


@pytest.mark.parametrize(
    ("counts", "expected"),
    [(COUNTS, {0: [1, 3], 1: [3, 2, 1]}), (None, {0: [0, 1, 2], 1: [0, 1]})],
    ids=["by counts", "evenly"],
)
def test_auto_fills_the_memory(tiny_pack, counts, expected):
    plan = plan_of(tiny_pack(), room_for(tiny_pack(), 5), counts=counts)
    assert plan.experts == expected
    assert "5 of 12 routed experts" in str(plan)
    assert ("evenly" in str(plan)) == (counts is None)


def test_the_counts_of_a_parity_report_are_used(tiny, tmp_path, short_parity):
    options = {"calibration": "none", "allow_high_perplexity": True}
    path = ktconvert.convert(tiny("mixtral")[1], "amxint8", tmp_path / "pack", **options)
    layers = json.loads((path / "parity.json").read_text())["layers"]
    busiest = {at: [np.argmax(layer["expert_tokens"])] for at, layer in enumerate(layers)}
    assert plan_of(path, 1 << 30, experts=1).experts == busiest != {0: [0], 1: [0]}


def test_a_pack_for_ktransformers_is_refused(tiny_pack):
    pack = Pack(tiny_pack())
    pack.storage = lambda _: Storage(
        (64, 64), "int8-grouped", "none", "kt", Grouping(64, "f32", "centre"), 1
    )
    with pytest.raises(ktrt.InputError, match="KTransformers"):
        Plan(pack, model_of(pack), {torch.device(KIND, 0): 1 << 30}, OPTIONS)


def test_a_number_is_for_each_layer(tiny_pack):
    assert plan_of(tiny_pack(), 1 << 30, counts=COUNTS, experts=1).experts == {0: [1], 1: [3]}
    assert plan_of(tiny_pack(), 1 << 30, experts=30).experts[1] == [0, 1, 2, 3, 4, 5]


def test_what_cannot_fit_is_refused(tiny_pack):
    free = room_for(tiny_pack(), 5)
    plan_of(tiny_pack(), free, experts=2)
    with pytest.raises(ktrt.InputError, match=r"more than .* Lower --gpu-experts"):
        plan_of(tiny_pack(), free, experts=3)
    with pytest.raises(ktrt.InputError, match="2 layers cannot fill 3 devices"):
        plan_of(tiny_pack(), free, free, free)


def test_layers_follow_the_free_memory(tiny_pack):
    def layers(*free):
        return [list(part.layers) for part in plan_of(tiny_pack("glm_moe_dsa"), *free).parts]

    assert layers(4 << 30, 2 << 30) == [[0, 1], [2]]
    assert layers(1 << 30, 80 << 30) == [[0], [1, 2]]


@pytest.mark.parametrize("kind", ["qwen3_next", "glm_moe_dsa"])
def test_the_plan_counts_the_bytes_that_are_loaded(pretend, tiny_pack, kind):
    def held():
        gc.collect()
        tensors = [each for each in gc.get_objects() if type(each) is PretendTensor]
        return {t.inner.untyped_storage(): t.place for t in tensors}

    path = tiny_pack(kind, "amxint4")
    plan, pack, before = plan_of(path, 1 << 30, 1 << 30, experts=2), Pack(path), held()
    placed = Placed(Device(1), pack, model_of(pack), plan, fallbacks, 64)
    placed.splits.clear()
    loaded = {memory: place for memory, place in held().items() if memory not in before}
    for place, part in enumerate(plan.parts):
        found = sum(memory.nbytes() for memory in loaded if loaded[memory] == place)
        assert found == sum(part.uses[use] for use in ("dense weights", "experts", "cache"))
