"""Prometheus metrics. No label holds anything that a client wrote."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
# Those that end in _total are counters.
READINGS = {
    "requests_open": "Requests that run or wait; one with several replies counts for each",
    "streams_running": "Replies that are in the batch",
    "streams_waiting": "Replies that wait for a seat or for room in the cache",
    "cache_tokens_held": "Tokens of running replies in the cache",
    "cache_tokens_capacity": "Tokens that the cache has room for",
    "prompt_tokens_read_total": "Tokens of prompts that the model has read",
    "prompt_tokens_reused_total": "Tokens of prompts that were in the cache",
    "tokens_generated_total": "Tokens that the model has drawn",
    "preemptions_total": "Replies that gave up their cache, and were computed again",
    "rows_total": "Texts, pairs and tensor requests that were computed",
    "batches_total": "Runs that computed them",
}
Readings = Callable[[], Iterator[tuple[str, dict[str, int]]]]  # for each model, values of some READINGS


class _Models(Collector):
    def __init__(self, readings: Readings) -> None:
        self._readings = readings

    def collect(self) -> Iterator[Metric]:
        readings = list(self._readings())
        for name, text in READINGS.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"clinfer_{name}", text, labels=["model"])
            for model, values in readings:
                if name in values:
                    family.add_metric([model], values[name])
            yield family


class Metrics:
    def __init__(self, readings: Readings) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Models(readings))
        labels = ("route", "model")
        self._requests = Counter("clinfer_requests", "Requests", (*labels, "status"), registry=registry)
        self._seconds = Histogram(
            "clinfer_request_seconds", "Until the response's end", labels, registry=registry, buckets=_SECONDS
        )
        self.first_token = Histogram(
            "clinfer_first_token_seconds",
            "Until a reply begins",
            ["model"],
            registry=registry,
            buckets=_SECONDS,
        )

    def count_request(self, route: str, model: str, status: int, seconds: float) -> None:
        self._requests.labels(route, model, status).inc()
        self._seconds.labels(route, model).observe(seconds)
