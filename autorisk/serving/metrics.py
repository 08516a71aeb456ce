"""The Prometheus metrics of a server."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

_LATENCY_BUCKETS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)  # in seconds
_PROBABILITY_BUCKETS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, *(n / 10 for n in range(2, 11)))
_MAGNITUDES = [float(f"{mantissa}e{exponent}") for exponent in range(-2, 8) for mantissa in (1, 3)]
_PREDICTION_BUCKETS = sorted([*(-magnitude for magnitude in _MAGNITUDES), 0, *_MAGNITUDES])


class ServerMetrics:
    """The metrics of all workers. No label value comes from a request, so the number of series is bounded."""

    def __init__(self, get_queue_length: Callable[[], int]) -> None:
        self._registry = CollectorRegistry()
        options: dict[str, Any] = {"namespace": "autorisk", "registry": self._registry}
        self._requests = Counter("requests", "HTTP requests.", ["route", "status"], **options)
        self._latency = Histogram(
            "request_duration_seconds",
            "The time from the headers to the response, of successful requests.",
            ["route"],
            buckets=_LATENCY_BUCKETS,
            **options,
        )
        self._scores = Counter("scores", "Scored applicants.", ["target"], **options)
        self._flags = Counter("flags", "Scored applicants with a flag.", ["target", "flag"], **options)
        self._probability = Histogram(
            "probability", "Predicted probabilities.", ["target", "column"], buckets=_PROBABILITY_BUCKETS, **options
        )
        self._prediction = Histogram(
            "prediction", "Predictions of numeric targets.", ["target"], buckets=_PREDICTION_BUCKETS, **options
        )
        Gauge("queue_length", "Requests that wait for a worker.", **options).set_function(get_queue_length)

    def record_request(self, route: str, status: int, seconds: float) -> None:
        """Count a request. Only a successful one enters the latency, which fast rejections would understate."""
        self._requests.labels(route, str(status)).inc()
        if status < 400:
            self._latency.labels(route).observe(seconds)

    def record_decision(self, decision: dict[str, Any]) -> None:
        """Count one of `JobResult.decisions`."""
        target = decision["target"]
        self._scores.labels(target).inc()
        for flag in decision["flags"] or ():
            self._flags.labels(target, flag).inc()
        for key, value in decision.items():
            if key.startswith("probability"):
                self._probability.labels(target, key).observe(value)
            elif key == "prediction":
                self._prediction.labels(target).observe(value)

    def render(self) -> bytes:
        """Return the metrics in Prometheus's text format."""
        return generate_latest(self._registry)
