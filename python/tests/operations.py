"""Every operation, as a function of a maker of tensors with some rows. Each returns its outputs and its work."""

from functools import partial

import torch
import torch.distributed as dist

N = 3


def all_reduce(new, op, **on):
    return [x := new(2)], dist.all_reduce(x, op, **on)


def all_reduce_coalesced(new, op, **on):
    return (xs := [new(2), new(5)]), dist.all_reduce_coalesced(xs, op, **on)


def reduce(new, op, **on):
    return [x := new(2)][: dist.get_rank() == 1], dist.reduce(x, 1, op, **on)


def reduce_scatter(new, op, **on):
    return [x := new(2)], dist.reduce_scatter(x, [new(2) for _ in range(N)], op, **on)


def reduce_scatter_tensor(new, op, **on):
    return [x := new(2)], dist.reduce_scatter_tensor(x, new(2 * N), op, **on)


def broadcast(new, **on):
    return [x := new(2)], dist.broadcast(x, 2, **on)


def all_gather(new, **on):
    return (xs := [new(2) for _ in range(N)]), dist.all_gather(xs, new(2), **on)


def all_gather_tensor(new, **on):
    return [x := new(2 * N)], dist.all_gather_into_tensor(x, new(2), **on)


def all_gather_coalesced(new, **on):
    lists = [[new(2), new(3)] for _ in range(N)]
    return sum(lists, []), dist.all_gather_coalesced(lists, [new(2), new(3)], **on)


def gather(new, **on):
    xs = [new(2) for _ in range(N)] if dist.get_rank() == 1 else []
    return xs, dist.gather(new(2), xs or None, 1, **on)


def scatter(new, **on):
    return [x := new(2)], dist.scatter(x, [new(2) for _ in range(N)] if dist.get_rank() == 2 else None, 2, **on)


def all_to_all(new, **on):
    xs, sources = [new(2) for _ in range(N)], [new(2) for _ in range(N)]
    if on["group"]:  # an older Gloo lacks the list form
        return (x := torch.cat(xs)).chunk(N), dist.all_to_all_single(x, torch.cat(sources), **on)
    return xs, dist.all_to_all(xs, sources, **on)


def all_to_all_single(new, **on):
    return [x := new(2 * N)], dist.all_to_all_single(x, new(2 * N), **on)


def all_to_all_uneven(new, **on):
    rank = dist.get_rank()
    return [x := new(N * rank)], dist.all_to_all_single(x, new(3), [rank] * N, [0, 1, 2], **on)


def ring(new, group, async_op):
    rank, x, y = dist.get_rank(), new(2), new(3)
    before, after = (rank - 1) % N, (rank + 1) % N
    batch = [
        (dist.irecv, y, before, 8),
        (dist.irecv, x, before, 7),
        (dist.isend, new(2), after, 7),
        (dist.isend, new(3), after, 8),
    ]
    for work in dist.batch_isend_irecv(
        [dist.P2POp(call, tensor, peer, group, tag) for call, tensor, peer, tag in batch]
    ):
        work.wait()
    return [x, y], None


REDUCING = [all_reduce, all_reduce_coalesced, reduce, reduce_scatter, reduce_scatter_tensor]
MOVING = [
    broadcast,
    all_gather,
    all_gather_tensor,
    all_gather_coalesced,
    gather,
    scatter,
    all_to_all,
    all_to_all_single,
    all_to_all_uneven,
]
COLLECTIVES = [*(partial(case, op=dist.ReduceOp.SUM) for case in REDUCING), *MOVING]
