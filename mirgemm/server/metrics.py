"""What `/metrics` shows, in Prometheus' format. No label holds anything that a client wrote."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from mirgemm.async_llm import AsyncLLM

_COUNTERS = {
    "steps": "Steps of the engine.",
    "prompt_tokens": "Tokens of the prompts that have started.",
    "cached_tokens": "Those of them that the prefix cache had.",
    "generated_tokens": "Tokens generated.",
    "preemptions": "Times that a sequence gave up its pages.",
    "drafted_tokens": "Tokens drafted for speculation.",
    "accepted_tokens": "Those of them that were kept.",
}
_GAUGES = {
    "running": "Sequences that are running.",
    "waiting": "Sequences that wait for their turn.",
    "kv_cache_usage": "The share of the KV cache that running sequences hold, from 0 to 1.",
}
_SECONDS = [digit * 10.0**power for power in range(-3, 2) for digit in (1, 2, 3, 5, 7.5)]


class Metrics:
    def __init__(self, llm: AsyncLLM) -> None:
        self._registry = registry = CollectorRegistry()
        self.requests = Counter("mirgemm_requests", "Requests that have ended.", ["route", "status"], registry=registry)
        self.queue = Gauge("mirgemm_queue", "Choices that have been admitted and have not ended.", registry=registry)
        self.first_token, self.between_tokens = (
            Histogram(f"mirgemm_{name}_seconds", meaning, buckets=[round(s, 4) for s in _SECONDS], registry=registry)
            for name, meaning in (
                ("time_to_first_token", "From a request's arrival to the first token of each choice."),
                ("time_between_tokens", "From one token of a choice to its next; the mean, for those sent together."),
            )
        )
        registry.register(_EngineCollector(llm))
        ProcessCollector(registry=registry)

    def text(self) -> bytes:
        return generate_latest(self._registry)


class _EngineCollector(Collector):
    def __init__(self, llm: AsyncLLM) -> None:
        self._llm = llm

    def collect(self) -> Iterator[Metric]:
        stats = self._llm.stats
        for family, meanings in (CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES):
            for name, meaning in meanings.items():
                yield family(f"mirgemm_{name}", meaning, value=getattr(stats, name))
