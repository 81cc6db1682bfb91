"""The server's Prometheus metrics, as vLLM's `get_metrics` gives them."""

from dataclasses import dataclass, field


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Vector(Metric):
    values: list[int]


@dataclass
class Histogram(Metric):
    """`buckets` maps each upper bound, the last being "+Inf", to the count of samples up to it."""

    count: int = 0
    sum: float = 0
    buckets: dict[str, int] = field(default_factory=dict)


def read_metrics(exposition: str) -> list[Metric]:
    from prometheus_client.parser import text_string_to_metric_families

    metrics: list[Metric] = []
    for family in text_string_to_metric_families(exposition):
        if not family.name.startswith("vllm:"):
            continue
        if family.name.endswith("_per_pos"):
            if samples := sorted(family.samples, key=lambda sample: int(sample.labels["position"])):
                labels = {key: value for key, value in samples[0].labels.items() if key != "position"}
                metrics.append(Vector(family.name, labels, [int(sample.value) for sample in samples]))
        elif family.type == "counter":
            metrics += [Counter(family.name, sample.labels, int(sample.value)) for sample in family.samples]
        elif family.type == "histogram":
            histograms: dict[str, Histogram] = {}
            for sample in family.samples:
                labels = {key: value for key, value in sample.labels.items() if key != "le"}
                histogram = histograms.setdefault(repr(labels), Histogram(family.name, labels))
                if sample.name.endswith("_bucket"):
                    histogram.buckets[sample.labels["le"]] = int(sample.value)
                elif sample.name.endswith("_count"):
                    histogram.count = int(sample.value)
                elif sample.name.endswith("_sum"):
                    histogram.sum = sample.value
            metrics += histograms.values()
        else:
            metrics += [Gauge(family.name, sample.labels, sample.value) for sample in family.samples]
    return metrics
