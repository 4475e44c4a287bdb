"""The Prometheus metrics that /metrics serves."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from zoo.serving.predictor import Predictor

LATENCY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
BATCH_SIZE_BUCKETS = [2**power for power in range(11)]


class ServerMetrics(Collector):
    """The metrics of one server. It has its own registry, so that a process can run several servers."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor = predictor
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("zoo_requests", "Requests to /predict", ["status"], registry=registry)
        self.errors = Counter("zoo_errors", "Failed requests to /predict", registry=registry)
        self.latency = Histogram(
            "zoo_request_latency_seconds", "Latency of successful requests", buckets=LATENCY_BUCKETS, registry=registry
        )
        self.batch_sizes = Histogram("zoo_batch_size", "Rows per batch", buckets=BATCH_SIZE_BUCKETS, registry=registry)
        self.in_flight = Gauge("zoo_requests_in_flight", "Requests to /predict in progress", registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)

    def record_request(self, status: int, latency_seconds: float) -> None:
        self.requests.labels(status).inc()
        if status == 200:
            self.latency.observe(latency_seconds)
        else:
            self.errors.inc()

    def collect(self) -> Iterator[CounterMetricFamily]:
        """Yield the predictor's drift counts. The registry calls this on each scrape."""
        family = CounterMetricFamily("zoo_unusual_inputs", "Values that show data drift", labels=["column", "kind"])
        drift_keys = self.predictor.feature.drift_keys
        for (column, kind), count in zip(drift_keys, self.predictor.drift_counts.tolist(), strict=True):
            if kind:
                family.add_metric([column, kind], count)
        yield family
