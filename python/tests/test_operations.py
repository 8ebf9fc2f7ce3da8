"""Each operation runs on tutti and on Gloo. Gloo gets plain CPU tensors, of a wider type where it lacks one."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import tutti
from operations import COLLECTIVES, REDUCING, N, ring
from torch.distributed import ReduceOp

WIDER = {torch.int16: torch.int32, torch.bool: torch.int32, torch.float16: torch.float32, torch.bfloat16: torch.float32}
DTYPES = [torch.float32, torch.float64, torch.int8, torch.uint8, torch.int32, torch.int64, torch.complex64, *WIDER]

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def outcome(case, dtype, columns, convert, **on):
    generator = torch.Generator().manual_seed(dist.get_rank())

    def new(rows):
        parts = torch.randint(
            0 if dtype in (torch.uint8, torch.bool) else -3, 4, (2, rows, columns), generator=generator
        )
        return convert(
            (parts[0] + 1j * parts[1] if dtype.is_complex else parts[0] // (1 + (dtype == torch.bool))).to(dtype)
        )

    outputs, work = case(new, **on)
    if work:
        work.wait()
    return outputs


def compare(case, dtype, device, gloo, columns=4, strided=False, async_op=False):
    def for_gloo(x):
        return torch.view_as_real(x) if x.is_complex() else x.to(WIDER.get(dtype, dtype))

    def for_tutti(x):
        return x.repeat_interleave(2, 1).to(device)[:, ::2] if strided else x.to(device)

    wanted = outcome(case, dtype, columns, for_gloo, group=gloo, async_op=False)
    for got, want in zip(outcome(case, dtype, columns, for_tutti, group=None, async_op=async_op), wanted, strict=True):
        want = torch.view_as_complex(want) if dtype.is_complex else want.to(dtype)
        torch.testing.assert_close(got.cpu(), want, msg=lambda words: f"{case} of {dtype}: {words}")


def test_every_operation_gives_gloos_result(job, device):
    def check(_):
        gloo = dist.new_group(backend="gloo")
        for case in [*COLLECTIVES, ring]:
            for dtype, strided in itertools.product(DTYPES, (False, True)):
                compare(case, dtype, device, gloo, strided=strided, async_op=strided)
            compare(case, torch.float32, device, gloo, columns=0)
            compare(case, torch.float32, device, gloo, columns=300_001, async_op=True)
        for case, op in itertools.product(
            REDUCING, (ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX, ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)
        ):
            for dtype in torch.int16, torch.int64, torch.bool:
                compare(partial(case, op=op), dtype, device, gloo)

    job(N, check)


def test_what_gloo_lacks(job, device):
    def check(rank):
        def of(*values):
            return torch.tensor(values, dtype=torch.float32, device=device)

        dist.all_reduce(x := of(rank), ReduceOp.AVG)
        dist.all_reduce(y := of(1), dist._make_nccl_premul_sum(0.5 * rank))
        dist.all_gather(xs := [of(*[9] * other) for other in range(N)], of(*[rank] * rank))
        dist.reduce_scatter(z := of(*[9] * rank), [of(*[rank] * other) for other in range(N)])
        assert torch.cat([x, y, *xs, z]).tolist() == [1, 1.5, 1, 2, 2] + [3] * rank
        dist.group.WORLD._get_backend(x.device).allreduce([x := (1j * of(1)).conj()]).wait()
        assert x.item() == -3j
        dist.broadcast(x := of(2**rank).to(torch.float8_e8m0fnu), 1)
        assert x.float().item() == 2
        with dist._coalescing_manager(device=torch.device(device), async_ops=True) as manager:
            dist.all_gather_into_tensor(x := of(9, 9, 9), of(rank))
            dist.all_gather_into_tensor(y := of(9, 9, 9), of(-rank))
        manager.wait()
        assert x.tolist() == (-y).tolist() == [0, 1, 2]

    job(N, check)


def test_objects_functional_collectives_and_meshes(job, device):
    def check(rank):
        dist.all_gather_object(all := [None] * 4, {"rank": rank})
        dist.broadcast_object_list(one := ["x" * rank], 3)
        dist.scatter_object_list(own := [None], list("abcd"), 1)
        dist.gather_object(rank, some := [None] * 4 if rank == 0 else None)
        assert all[2] == {"rank": 2} and one == ["xxx"] and own == ["abcd"[rank]] and some in (None, [0, 1, 2, 3])
        (dist.recv_object_list if rank % 2 else dist.send_object_list)(note := [rank], rank ^ 1)
        assert note == [rank & 2]

        x, odd = torch.tensor([1.0, 2.0], device=device) * rank, dist.new_group([1, 3])
        if rank % 2:
            dist.broadcast(y := x.clone(), 3, odd)
            assert y.tolist() == [3, 6]
        mesh = dist.device_mesh.init_device_mesh(device, (2, 2), mesh_dim_names=("across", "within"))
        pair = mesh["within"]
        first = rank & 2
        assert functional.all_reduce(x, "sum", mesh["across"]).tolist() == [2 + rank % 2 * 2, 4 + rank % 2 * 4]
        assert functional.all_gather_tensor(x, 0, pair).tolist() == [first, 2 * first, first + 1, 2 * first + 2]
        assert functional.reduce_scatter_tensor(x, "max", 0, pair).tolist() == [(first + 1) * (1 + rank % 2)]
        assert functional.all_to_all_single(x, None, None, pair).tolist() == [
            each * (1 + rank % 2) for each in (first, first + 1)
        ]
        dist.barrier()

    job(4, check)


def test_what_is_unsupported_says_what_it_is(job, device):
    def check(rank):
        x, options = torch.ones(4, device=device), dist.ReduceOptions()
        options.reduceOp = ReduceOp.MAX
        dist.all_reduce(torch.ones(1, device=device))
        for words, call in {
            "sparse tensors takes": lambda: dist.all_reduce(x.to_sparse(), ReduceOp.MAX),
            "expanded": lambda: dist.all_reduce(x.expand(2, 4), async_op=True),
            "MAX .* ComplexFloat": lambda: dist.group.WORLD.reduce([x * 1j], options),
            "AVG .* Bool": lambda: dist.all_reduce(x.bool(), ReduceOp.AVG),
            "BXOR .* Float": lambda: dist.all_reduce(x, ReduceOp.BXOR, async_op=True),
            "4 elements is not 2 blocks of 4": lambda: dist.all_gather_into_tensor(x, x.clone(), async_op=True),
            "1 tensors for 2 ranks": lambda: dist.all_gather([x], x.clone()),
            "own block": lambda: dist.reduce_scatter(x, [x[:1], x[:1]]),
            "type Float and type Double": lambda: dist.all_gather_into_tensor(x.double().repeat(2), x),
            "no rank 2": lambda: dist.group.WORLD.broadcast(x, 2),
            "splits": lambda: dist.all_to_all_single(x, x.clone(), [1, 1], [2, 2]),
            "tag": lambda: dist.isend(x, 1 - rank, tag=-1),
        }.items():
            with pytest.raises(tutti.InvalidArgument, match=words):
                call()
        dist.all_reduce(x)
        assert x.tolist() == [2] * 4

    job(2, check)
