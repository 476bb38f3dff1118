"""A step as graphs, with the host's actions between them."""

import contextlib
import gc
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

Action = Callable[[], object]
Result = TypeVar("Result")


class Timeline:
    """Does everything at once."""

    def on_host(self, action: Action, then: torch.device | None = None) -> None:
        """Does what a graph cannot hold. Work continues on the device `then`, or the same one."""
        action()
        if then is not None:
            torch.accelerator.set_device_index(then)


class Recording(Generic[Result]):
    def __init__(self, actions: list[Action], result: Result) -> None:
        self._actions, self._result = actions, result

    def replay(self) -> Result:
        """The result is valid until any recording of the same recorder is replayed."""
        for action in self._actions:
            action()
        return self._result


class Recorder(Timeline):
    """Does nothing but record. A device's graphs share their memory, as they never overlap."""

    def __init__(self, devices: list[torch.device]) -> None:
        self._device = self._first = devices[0]
        self._streams = {device: torch.Stream(device) for device in devices}
        self._pools: dict[torch.device, Any] = {}
        self._actions: list[Action] = []
        self._capture = contextlib.ExitStack()

    def record(self, step: Callable[[Timeline], Result]) -> Recording[Result]:
        self._actions, self._device = [], self._first
        for device in self._streams:
            torch.accelerator.synchronize(device)
        collecting = gc.isenabled()
        gc.disable()  # Freeing an older graph or pinned buffer would spoil the capture.
        try:
            with self._capture:
                self._begin()
                result = step(self)
        finally:
            if collecting:
                gc.enable()
        return Recording(self._actions, result)

    def on_host(self, action: Action, then: torch.device | None = None) -> None:
        self._capture.close()
        self._actions.append(action)
        self._device = then or self._device
        self._begin()

    def _begin(self) -> None:
        device, pool = self._device, self._pools.get(self._device)
        torch.accelerator.set_device_index(device)
        self._capture.enter_context(self._streams[device])  # The default one cannot be captured.
        graph: Any
        if device.type == "cuda":  # Its class is older than the neutral one.
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        else:
            graph = torch.accelerator.Graph(pool=pool)
            graph.capture_begin()

        def end() -> None:
            graph.capture_end()
            self._pools[device] = graph.pool()
            self._actions.append(graph.replay)

        self._capture.callback(end)
