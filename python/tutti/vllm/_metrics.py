"""The connector's counters, which vLLM carries to its log and to its /metrics."""

from typing import Any

from prometheus_client import Counter, Gauge, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

# A key of the counts is a counter's name, and then its outcome if it has any.
_COUNTERS = {
    "loads": ("Loads of a request's blocks from a prefill engine.", ("succeeded", "failed", "aborted")),
    "loaded_blocks": ("Blocks that successful loads have brought.", ()),
    "received_bytes": ("Bytes that the workers have received from prefill engines.", ()),
    "foreign_tickets": ("Requests that came with the ticket of another prompt, and computed their own.", ()),
    "claims": ("Requests whose held blocks a decode engine has claimed.", ()),
    "handoffs": ("Requests whose blocks were held for a decode engine.", ("released", "expired", "decoder_gone")),
}
_BUCKETS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10


class Stats(KVConnectorStats):
    """What has happened since the last report. Its data travels between processes, and so has plain types."""

    def count(self, key: str, amount: int = 1) -> None:
        counts = self.data.setdefault("counts", {})
        counts[key] = counts.get(key, 0) + amount

    def time_load(self, seconds: float) -> None:
        self.data.setdefault("load_seconds", []).append(seconds)

    def set_held(self, requests: int) -> None:
        self.data["held_requests"] = requests

    def take(self) -> "Stats | None":
        """Returns a report, unless it would be empty, and starts over."""
        report = None if self.is_empty() else Stats(self.data)
        self.reset()
        return report

    def reset(self) -> None:
        self.data: dict[str, Any] = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        for key, amount in other.data.get("counts", {}).items():
            self.count(key, amount)
        for seconds in other.data.get("load_seconds", ()):
            self.time_load(seconds)
        if "held_requests" in other.data:
            self.set_held(other.data["held_requests"])
        return self

    def reduce(self) -> dict[str, int | float]:
        summary: dict[str, int | float] = dict(self.data.get("counts", {}))
        if seconds := self.data.get("load_seconds"):
            summary["mean load ms"] = round(1000 * sum(seconds) / len(seconds), 1)
        return summary


class Metrics(KVConnectorPromMetrics):
    def __init__(
        self, config: Any, types: dict[type, Any], labels: list[str], engines: dict[int, list[object]]
    ) -> None:
        super().__init__(config, types, labels, engines)
        self._counters = {}
        for name, (text, outcomes) in _COUNTERS.items():
            counter = types[Counter](f"vllm:tutti_{name}", text, labels + ["outcome"] * bool(outcomes))
            for engine, values in engines.items():
                for outcome in outcomes:
                    self._counters[engine, f"{name} {outcome}"] = counter.labels(*values, outcome)
                if not outcomes:
                    self._counters[engine, name] = counter.labels(*values)
        text = "Time from the order for a successful load until all ranks have reported its end."
        seconds = types[Histogram]("vllm:tutti_load_seconds", text, labels, buckets=_BUCKETS)
        text = "Requests whose blocks are now held for a decode engine."
        held = types[Gauge]("vllm:tutti_held_requests", text, labels, multiprocess_mode="mostrecent")
        self._seconds = {engine: seconds.labels(*values) for engine, values in engines.items()}
        self._held = {engine: held.labels(*values) for engine, values in engines.items()}

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for key, amount in transfer_stats_data.get("counts", {}).items():
            self._counters[engine_idx, key].inc(amount)
        for seconds in transfer_stats_data.get("load_seconds", ()):
            self._seconds[engine_idx].observe(seconds)
        if "held_requests" in transfer_stats_data:
            self._held[engine_idx].set(transfer_stats_data["held_requests"])
