"""Makes _set_pg_timeout and the flight recorder work with tutti in PyTorch 2.11 and 2.13.

Those releases support both only for their built-in back ends. A program may import the functions by name, so they are
wrapped while PyTorch itself is imported. The wrappers change nothing for other back ends.
"""

import functools
import json
import os
import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any

Dump = dict[str, Any]

_adapter: Any = None


def extend() -> None:
    from torch.distributed import distributed_c10d

    c10d: Any = distributed_c10d
    if not hasattr(c10d, "set_timeout"):
        c10d._set_pg_timeout = _setting_timeouts(c10d._set_pg_timeout)
    if _lacks_recorder():
        native = _native()
        native._dump_fr_trace = _dumping_pickles(native._dump_fr_trace)
        native._dump_fr_trace_json = _dumping_json(native._dump_fr_trace_json)


def record_calls_of(adapter: Any) -> None:
    global _adapter
    if _lacks_recorder():
        size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE") or 2000
        adapter.keep_records(max(int(size), 0))
        _adapter = adapter


def _native() -> Any:
    from torch._C import _distributed_c10d

    return _distributed_c10d


def _lacks_recorder() -> bool:
    return not hasattr(_native(), "FlightRecorderHook")


def _setting_timeouts(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def set_timeout(timeout: timedelta, group: Any = None) -> None:
        import torch.distributed as dist

        chosen: Any = dist.group.WORLD if group is None else group
        backends = [chosen._get_backend(device) for device in getattr(chosen, "_device_types", [])]
        # TORCH_DISTRIBUTED_DEBUG puts a wrapper around each back end.
        backends = [getattr(backend, "wrapped_pg", backend) for backend in backends]
        ours = [backend for backend in backends if isinstance(backend, _native().Backend) and backend.name() == "tutti"]
        for backend in ours:
            backend.set_timeout(timeout)
        if not ours or len(ours) < len(backends):
            original(timeout, group)

    return set_timeout


def _dumping_pickles(original: Callable[..., bytes]) -> Callable[..., bytes]:
    @functools.wraps(original)
    def dump(includeCollectives: Any = None, includeStackTraces: Any = None, onlyActive: Any = None) -> bytes:
        dumped = original(includeCollectives, includeStackTraces, onlyActive)
        if _adapter is None:
            return dumped
        more: Dump = {} if includeStackTraces is False else {"frames": []}
        return pickle.dumps(_merge(pickle.loads(dumped), includeCollectives, onlyActive, more))

    return dump


def _dumping_json(original: Callable[..., bytes]) -> Callable[..., bytes]:
    @functools.wraps(original)
    def dump(includeCollectives: Any = None, onlyActive: Any = None) -> bytes:
        dumped = original(includeCollectives, onlyActive)
        if _adapter is None:
            return dumped
        return json.dumps(_merge(json.loads(dumped), includeCollectives, onlyActive, {})).encode()

    return dump


def _merge(dump: Dump, with_entries: bool | None, only_active: bool | None, more: Dump) -> Dump:
    """Adds the adapter's records to a dump, in time order. tutti's groups are numbered after PyTorch's."""
    configs, statuses = dump.get("pg_config") or {}, dump.get("pg_status") or {}
    first_id = 1 + max(map(int, statuses), default=-1)
    group_ids: dict[str, int] = {}
    entries = list(dump.get("entries") or [])
    for entry in _adapter.records():
        name, description = entry["process_group"]
        configs[name] = {"name": name, "desc": description, "ranks": str(entry.pop("ranks"))}
        group_id = group_ids.setdefault(name, first_id + len(group_ids))
        _note_progress(statuses.setdefault(str(group_id), {}), entry)
        if not (only_active and entry["state"] == "completed"):
            entries.append({**entry, **more, "pg_id": group_id, "time_discovered_started_ns": None})
    dump |= {"pg_config": configs, "pg_status": statuses}
    if with_entries is not False:
        entries.sort(key=lambda entry: entry["time_created_ns"])
        dump["entries"] = [{**entry, "record_id": number} for number, entry in enumerate(entries)]
    return dump


def _note_progress(status: Dump, entry: Dump) -> None:
    for stage in "enqueued", "started", "completed":
        status.setdefault(f"last_{stage}_collective", -1)
    if not entry["is_p2p"]:
        status["last_enqueued_collective"] = entry["collective_seq_id"]
        if entry["state"] == "completed":
            status["last_completed_collective"] = entry["collective_seq_id"]
