import pytest

from engines import FreeDrafts, make_runner
from ktformats.reader import Pack
from ktrt.engine.engine import Engine
from ktrt.kv_cache.manager import CacheManager
from ktrt.loading import start_engine
from ktrt.settings import Settings


@pytest.fixture
def start(tiny_pack):
    engines = []

    def make(*which, cache=None, max_waiting=999, planner=None, **options):
        runner = make_runner(tiny_pack(*which), **options)
        manager = CacheManager(runner.kinds, runner.capacity, cache or {}, [runner])
        engines.append(Engine(runner, 1024, manager, max_waiting, planner=planner))
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()


@pytest.fixture
def load(monkeypatch):
    """Starts an engine as `ktrt serve` does, but with no drafts unless they are asked for."""
    monkeypatch.setattr("ktrt.engine.speculation.planner.Costs", FreeDrafts)
    engines = []

    def make(path, speculative="off", **settings):
        engines.append(
            start_engine(Pack(path), Settings("cpu", speculative=speculative, **settings))
        )
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()
