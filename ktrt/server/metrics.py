"""Prometheus metrics. No label holds anything that a client chose."""

from collections.abc import Iterator
from functools import partial

from fastapi import Response
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest

from ktrt.engine.engine import Engine
from ktrt.server.timings import Timings

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)

# By field of the engine's status.
_GAUGES = {
    "running": ("requests_running", "Requests in the batch"),
    "waiting": ("requests_waiting", "Requests in the queue"),
    "pages": ("kv_pages", "Pages in the KV cache"),
    "pages_in_use": ("kv_pages_in_use", "Pages that requests hold"),
    "cached_pages": ("kv_pages_cached", "Pages kept for later prompts"),
}
_COUNTERS = {
    "prompt_tokens": "Tokens in prompts",
    "cached_tokens": "Tokens in prompts that came from the prefix cache",
    "generated_tokens": "Tokens generated",
    "preemptions": "Times that a request gave up its pages",
    "failures": "Requests that failed in the engine",
    "draft_steps": "Steps in which a sequence had drafts to verify",
    "drafted_tokens": "Tokens that speculation drafted",
    "accepted_tokens": "Drafted tokens that the model accepted",
}


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "ktrt_http_requests", "Requests answered", ("route", "status"), registry=registry
        )
        seconds = partial(Histogram, namespace="ktrt", buckets=_SECONDS, registry=registry)
        self._durations = seconds(
            "http_request_duration_seconds", "From a request to the end of its answer", ("route",)
        )
        self.first_tokens = seconds(
            "time_to_first_token_seconds", "From a request to its first token"
        )
        self._prefills = seconds(
            "prefill_seconds", "From a request's first step to the end of its prompt"
        )
        self._decodes = seconds("decode_seconds", "From a request's first token to its last")

    def count(self, route: str, status: int, seconds: float, timings: Timings | None) -> None:
        self._requests.labels(route, status).inc()
        self._durations.labels(route).observe(seconds)
        if timings and timings.started is not None:
            self._prefills.observe(timings.prefill_seconds)
            self._decodes.observe(timings.decode_seconds)

    def collect(self) -> Iterator[Metric]:
        status = self._engine.status()
        for field, (name, meaning) in _GAUGES.items():
            yield GaugeMetricFamily(f"ktrt_{name}", meaning, getattr(status, field))
        for field, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"ktrt_{field}", meaning, getattr(status, field))

    async def report(self) -> Response:
        return Response(generate_latest(self._registry), media_type="text/plain; version=0.0.4")
