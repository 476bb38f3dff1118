"""`ktconvert plan`'s split between GPU and CPU, beside a server that is loaded on a mock GPU."""

import pytest

import ktconvert
import ktrt
import tiny_models
from ktconvert.forecast import describe, forecast
from ktformats.reader import Pack
from ktrt import loading
from ktrt.backends.gpu import fallbacks
from ktrt.backends.hybrid import devices
from ktrt.settings import Settings
from pretend_device import KIND


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    model = tiny_models.build("qwen3_moe", max_position_embeddings=65536)
    source = tiny_models.save(model, folder / "model")
    pack = ktconvert.convert(source, "amxint8", folder / "pack", calibration="none", parity=False)
    return source, pack


@pytest.fixture
def serve(pretend, long_model, monkeypatch):
    def start(free, **settings):
        pretend.free[0] = free
        chosen = Settings(KIND, 1, skip_checks=True, **settings)
        engine = loading.start_engine(Pack(long_model[1]), chosen)
        engine.close()
        return engine

    monkeypatch.setattr(devices, "choose_kernels", lambda: fallbacks)
    return start


def least_memory(serve):
    """The server's own refusal says how much it lacks. Its reserve is 3% of what is free."""
    with pytest.raises(ktrt.InputError) as refusal:
        serve(500_000_000)
    return int(500e6 + float(str(refusal.value).split()[3]) * 1e6 / 0.97)


@pytest.mark.parametrize(("spare", "all_experts"), [(350_000, False), (100_000_000, True)])
def test_the_split_is_that_of_the_server(serve, long_model, spare, all_experts):
    engine = serve(free := least_memory(serve) + spare)
    plan = engine.runner.plan
    held = sum(map(len, plan.experts.values()))
    assert (held == 12) == all_experts
    for given in long_model:
        facts = forecast(str(given), vram=str(free))
        assert facts["max_context"] == engine.max_model_len
        assert (facts["gpu"]["experts"], facts["gpu"]["cpu_experts"]) == (held, 12 - held)
        assert list(facts["gpu"]["bytes"].values()) == list(plan.parts[0].uses.values())


def test_the_flags_for_a_gpu_that_the_server_refuses_do_load(serve, long_model):
    facts = forecast(str(long_model[0]), vram=str(free := least_memory(serve) - 5_000_000))
    with pytest.raises(ktrt.InputError, match="more than"):
        serve(free)
    assert (facts["gpu"], facts["fits"], facts["max_context"]) == (None, True, 65536)
    assert "leave the GPU unused" in describe(facts)
    names, values = facts["gpu_flags"][::2], map(int, facts["gpu_flags"][1::2])
    settings = {n[2:].replace("-", "_"): v for n, v in zip(names, values, strict=True)}
    assert serve(free, **settings).max_model_len == settings["max_model_len"]
