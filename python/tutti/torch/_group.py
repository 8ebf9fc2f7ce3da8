"""torch.distributed's operations as tutti's. The names of the methods are PyTorch's, in all their spellings."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _ops as ops
from .._comm import Comm
from .._errors import InvalidArgument
from .._ops import Op, Reduction
from ._lanes import PAIR_TAG, Lanes
from ._staging import Staging, counts_of
from ._work import Work, Works

_REDUCTIONS: dict[str, Reduction] = {
    "SUM": "sum",
    "AVG": "avg",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}


# A program that calls a group itself may give a tensor for a list, and a reduction or a root for the options.


def _reduction(opts: Any) -> Reduction:
    if opts is None:
        return "sum"
    op: Any = getattr(opts, "reduceOp", opts)
    return _REDUCTIONS.get(getattr(op, "op", op).name) or float(op.__getstate__()[1])


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _listed(tensors: Any) -> Any:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _only(items: Any) -> Any:
    if len(items := _listed(items)) != 1:
        raise InvalidArgument(f"tutti supports one tensor for each rank, and not {len(items)}")
    return items[0]


def _one_list(lists: Any) -> Any:
    return lists if lists and isinstance(lists[0], Tensor) else _only(lists)


class ProcessGroup(dist.ProcessGroup):
    # PyTorch asks a group's back end for these, and this group is its own.
    supports_splitting = supports_coalescing = supports_shrinking = False

    def __init__(self, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)
        self._rank, self._size, self._name, self._description = options.group_rank, options.group_size, "", ""
        self._lanes = Lanes(
            options.store,
            options.global_ranks_in_group or range(self._size),
            self._rank,
            options.timeout.total_seconds(),
        )
        self._collectives = 0
        self._store: dist.Store = options.store
        self._coalesced: list[Work] | None = None
        for device in "cpu", "cuda":
            self._register_backend(torch.device(device), dist.ProcessGroup.BackendType.CUSTOM, None)

    def _run(
        self,
        staging: Staging,
        outputs: Sequence[Tensor],
        operations: Sequence[Op],
        opts: Any = None,
        peer: int | None = None,
    ) -> Work:
        lanes, device, ready = self._lanes, staging.device, None
        if device is not None and device.type == "cuda":
            with torch.cuda.device(device):
                if torch.cuda.is_current_stream_capturing():
                    raise InvalidArgument("tutti does not support the capture of CUDA graphs")
                ready = torch.cuda.current_stream().record_event()
        awaited = not getattr(opts, "asyncOp", True) and self._coalesced is None
        own_timeout = opts.timeout.total_seconds() if hasattr(opts, "timeout") else 0
        lane = lanes.choose(device, peer)
        work = Work(
            staging, list(_listed(outputs)), lane.ranks, peer, lanes.in_order if peer is None else lanes.by_itself
        )
        lane.submit(work, operations, own_timeout if own_timeout > 0 else lanes.timeout, ready, awaited)
        self._collectives += peer is None
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Work:
        return self.allreduce_coalesced([_only(tensors)], opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        staging, op = Staging(), _reduction(opts)
        buffers = [staging.destination(tensor, read_too=True) for tensor in tensors]
        return self._run(staging, tensors, [ops.all_reduce(each, each, op) for each in buffers], opts)

    def reduce(self, tensors: list[Tensor], opts: Any = None, op: Any = None) -> Work:
        staging = Staging()
        buffer = staging.destination(_only(tensors), read_too=True)
        return self._run(
            staging,
            tensors,
            [ops.reduce(buffer, buffer, _reduction(op if isinstance(opts, int) else opts), root=_root(opts))],
            opts,
        )

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Work:
        staging = Staging()
        buffer = (staging.source if _root(opts) == self._rank else staging.destination)(_only(tensors))
        return self._run(staging, tensors, [ops.broadcast(buffer, buffer, root=_root(opts))], opts)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        return self.allgather_coalesced([[output] for output in _one_list(outputs)], [_only(inputs)], opts)

    def allgather_coalesced(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        """outputs has a list for each rank."""
        staging = Staging()
        operations = [
            ops.all_gather(staging.destinations(parts), staging.source(own), counts=counts_of(parts))
            for own, *parts in zip(inputs, *outputs, strict=True)
        ]
        return self._run(staging, [tensor for each in outputs for tensor in each], operations, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        staging = Staging()
        operations = [
            ops.all_gather(staging.destination(dst), staging.source(src))
            for dst, src in zip(outputs, inputs, strict=True)
        ]
        return self._run(staging, outputs, operations, opts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Work:
        staging, parts = Staging(), _one_list(inputs)
        op = ops.reduce_scatter(
            staging.destination(_only(outputs)), staging.sources(parts), _reduction(opts), counts=counts_of(parts)
        )
        return self._run(staging, outputs, [op], opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        staging, op = Staging(), _reduction(opts)
        operations = [
            ops.reduce_scatter(staging.destination(dst), staging.source(src), op)
            for dst, src in zip(outputs, inputs, strict=True)
        ]
        return self._run(staging, outputs, operations, opts)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Work:
        staging, parts = Staging(), _one_list(outputs) if _root(opts) == self._rank else []
        dst = staging.destinations(parts) if parts else None
        return self._run(
            staging,
            parts,
            [ops.gather(dst, staging.source(_only(inputs)), root=_root(opts), counts=counts_of(parts))],
            opts,
        )

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Work:
        staging, parts = Staging(), _one_list(inputs) if _root(opts) == self._rank else []
        src = staging.sources(parts) if parts else None
        return self._run(
            staging,
            outputs,
            [ops.scatter(staging.destination(_only(outputs)), src, root=_root(opts), counts=counts_of(parts))],
            opts,
        )

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        staging = Staging()
        op = ops.all_to_all(
            staging.destinations(outputs),
            staging.sources(inputs),
            dst_counts=counts_of(outputs),
            src_counts=counts_of(inputs),
        )
        return self._run(staging, outputs, [op], opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int] | None,
        input_rows: list[int] | None,
        opts: Any = None,
    ) -> Work:
        staging = Staging()
        counts = {"dst_counts": self._blocks(output, output_rows), "src_counts": self._blocks(input, input_rows)}
        return self._run(
            staging, [output], [ops.all_to_all(staging.destination(output), staging.source(input), **counts)], opts
        )

    def _blocks(self, tensor: Tensor, rows: list[int] | None) -> list[int]:
        rows = rows or [len(tensor) // self._size] * self._size
        if sum(rows) != len(tensor):
            raise InvalidArgument(f"the splits {rows} do not add up to the tensor's {len(tensor)} rows")
        return [count * tensor.shape[1:].numel() for count in rows]

    def send(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        staging = Staging()
        return self._run(
            staging, tensors, [ops.send(staging.source(_only(tensors)), *self._channel(tensors, peer, tag))], peer=peer
        )

    def recv(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Work:
        staging = Staging()
        return self._run(
            staging,
            tensors,
            [ops.recv(staging.destination(_only(tensors)), *self._channel(tensors, peer, tag))],
            peer=peer,
        )

    def _channel(self, tensors: list[Tensor], peer: int, tag: int) -> tuple[int, int]:
        """Returns the peer as its lane numbers it, and the tag."""
        if not 0 <= peer < self._size or not 0 <= tag < PAIR_TAG:
            raise InvalidArgument(
                f"want a rank below {self._size} and a tag from 0 to {PAIR_TAG - 1}, not {peer} and {tag}"
            )
        return int(peer > self._rank) if tensors[0].is_cuda else peer, tag

    def recv_anysource(self, *_: object) -> Work:
        raise InvalidArgument("tutti does not support receiving from any source: give src")

    def barrier(self, opts: Any = None) -> Work:
        return self._run(Staging(), [], [ops.barrier()], opts)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _start_coalescing(self, _: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, _: torch.device) -> Works:
        parts, self._coalesced = self._coalesced or [], None
        return Works(parts)

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def shutdown(self) -> None:
        self._lanes.drain()
        self._lanes.close()

    def abort(self) -> None:
        self._lanes.close(Comm.abort)

    def set_timeout(self, timeout: timedelta) -> None:
        self._lanes.timeout = timeout.total_seconds()

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_backend(self, _: torch.device) -> Any:
        return self

    def getBackendName(self) -> str:
        return "tutti"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
