"""Makes the back end of a new process group, whose ranks meet through PyTorch's store."""

import os
import time
import warnings
from typing import Any

import torch.distributed as dist

from .._comm import Comm, init, new_id
from .._errors import Error, Timeout
from .._ops import barrier
from . import _adapter
from ._training import process_groups, roster, set_up


def new_backend(options: Any) -> object:
    adapter = _adapter.load()
    _adapter.attach(os.getpid())
    rank, size = options.group_rank, options.group_size
    global_ranks = options.global_ranks_in_group or list(range(size))
    process_groups.check_may_add()
    if not dist.is_initialized():
        set_up.begin(roster.seat.recorded_calls() if roster.seat else None)
    if roster.seat:  # There is no store.
        if dist.is_initialized():
            return adapter.child(process_groups.backend_of(dist.group.WORLD), global_ranks, options.timeout)
        return adapter.new_backend(roster.seat.world, rank, global_ranks, options.timeout)
    try:
        comm = _init_through_store(options.store, size, rank, options.timeout.total_seconds())
    except Timeout as error:
        raise Timeout(adapter.timed_out(str(error))) from None
    return adapter.new_backend(comm._handle.value, rank, global_ranks, options.timeout)


def _init_through_store(store: dist.Store, size: int, rank: int, timeout: float) -> Comm:
    """Creates the group's first communicator. Rank 0 deletes the ID afterwards, because the store may be reused."""
    if rank == 0:
        made = new_id()
        store.set("id", made.hex())
        try:
            comm = init(made, size, rank, timeout=timeout)
        finally:
            store.delete_key("id")
    else:
        comm = _init_with_id_from_store(store, size, rank, timeout)
    comm.do(barrier(), timeout=timeout)
    return comm


def _init_with_id_from_store(store: dist.Store, size: int, rank: int, timeout: float) -> Comm:
    """Polls the store for rank 0's ID. An ID that fails may be left from an earlier attempt, so polling goes on."""
    deadline, tried, pause = time.monotonic() + timeout, None, 0.001
    failure: Error = Timeout(f"rank 0 has not come within {timeout} s")
    while (left := deadline - time.monotonic()) > 0:
        if (found := store.compare_set("id", "none", "none")) in (tried, b"none"):
            pause = min(1.2 * pause, 0.2)
            time.sleep(pause)
            continue
        tried = found
        try:
            return init(bytes.fromhex(found.decode()), size, rank, timeout=left)
        except Error as error:
            if type(error) is not Error or "invalid usage" in str(error):
                raise
            warnings.warn(f"waiting for another ID, in case an earlier attempt left this one: {error}", stacklevel=1)
            failure = error
    raise failure
