"""`ktrt bench --simulate-cores`. With a tiny read rate its times follow from the bytes alone."""

import json

import pytest

from ktformats.reader import Pack
from ktrt.backends.native.recorder import NativeOps
from ktrt.commands.simulate import Simulated, SimulatedDevice
from ktrt.models import model_of
from ktrt.ops import Span


def test_a_stage_waits_for_its_busiest_node(tiny_pack):
    pack, device = Pack(tiny_pack("llama")), SimulatedDevice(Simulated(20, 10, 1.0))
    down = model_of(pack).layers[0].sublayers[1].block.gated.down
    ops = NativeOps(device, pack, 1, 1)
    ops.linear(ops.blank(down.shape[1]), down)
    device.simulation.start_step()
    ops.run([0], [Span(0, 1, 0, ())])
    device.simulation.end_step()
    ideal, predicted, serial = device.simulation.take()["linear down"]
    # Twelve panels on ten nodes: the two workers of some node read two of them.
    assert down.shape[0] == 12 * 16
    panel_bytes = pack.parts(down.name)["codes"].nbytes / 12
    assert ideal == pytest.approx(12 * panel_bytes / 20)
    assert predicted - serial == pytest.approx(2 * panel_bytes / 2 + 3e-6, rel=1e-12)


@pytest.mark.parametrize("kind", ["granitemoe", "deepseek_v32", "qwen4_exp", "deepseek_v4"])
def test_each_kind_of_cache_is_simulated_at_depth(command, tiny_pack, kind):
    def simulate(depth):
        flags = "--simulate-cores", 96, "--simulate-nodes", 2, "--simulate-read-rate", 0.1
        sizes = "--depth", depth, "--prompt-tokens", 10, "--new-tokens", 3
        outcome = command("ktrt", "bench", tiny_pack(kind), "--json", *flags, *sizes)
        assert outcome.status == 0, outcome.err
        return json.loads(outcome.out)["simulated"]

    found = simulate(3000)  # The turn would not have fitted a step unless these were cached.
    assert 0 < found["decode_efficiency"] < 1
    assert 0 < found["prefill_efficiency"] < 1
    assert found["scratch_bytes"] > 0
    assert found["seconds_per_token"]["decode"]["attention"]["ideal"] > 0


def test_flags_that_do_not_fit_are_refused(refused, tiny_pack):
    bench = "ktrt", "bench", tiny_pack()
    refused([*bench, "--simulate-nodes", 2], "need --simulate-cores")
    refused([*bench, "--simulate-cores", 2, "--simulate-nodes", 3], "cannot be more")
    refused([*bench, "--simulate-cores", 2, "--batch", 2], "--batch")
