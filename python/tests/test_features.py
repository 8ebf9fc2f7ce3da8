"""PyTorch's tools and options work with tutti as they do with Gloo."""

import contextlib
import json
import multiprocessing
import pickle
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import tutti
from operations import COLLECTIVES, N
from torch import nn
from torch._C import _distributed_c10d as native
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


@pytest.fixture
def compare(job, device):
    """Runs a function of a group and a device with tutti and with Gloo, and compares what it returns."""

    def run(count, function, same=torch.testing.assert_close):
        def check(_):
            same(function(dist.new_group(), device), function(dist.new_group(backend="gloo"), "cpu"))

        job(count, check)

    return run


def assert_same(got, wanted):
    assert got == wanted
    assert got


def own_values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(dist.get_rank()))


def new_ddp(group, device, **options):
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 3))
    return nn.parallel.DistributedDataParallel(model.to(device), process_group=group, **options)


def train(model, inputs):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in inputs:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return [each.detach().cpu() for each in model.parameters()]


def test_a_compiled_ddp_model(compare):
    def weights(group, device):
        torch.compiler.reset()
        model = torch.compile(new_ddp(group, device), backend="aot_eager")
        return train(model, own_values(4, 16, 8).to(device))

    compare(2, weights)


@pytest.mark.parametrize("hook", ["ALLREDUCE", "FP16_COMPRESS", "fp16_compress_hook", "bf16_compress_hook"])
def test_the_built_in_hooks_of_ddp(compare, hook):
    def weights(group, device):
        model = new_ddp(group, device, bucket_cap_mb=0.1)
        if hook.isupper():
            model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook))
        else:
            # PyTorch refuses its hook for bfloat16 by name, unless it was built with NCCL.
            model.register_comm_hook(group, lambda state, bucket: getattr(default_hooks, hook)(state, bucket))
        return train(model, own_values(4, 16, 8).to(device))

    compare(2, weights, lambda got, wanted: torch.testing.assert_close(got, wanted, rtol=0, atol=2e-4))


def test_sparse_gradients(compare):
    def weights(group, device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(50, 4, sparse=True), nn.Linear(4, 2)).to(device)
        model = nn.parallel.DistributedDataParallel(model, process_group=group)
        return train(model, (own_values(4, 3 + dist.get_rank()).abs() * 9).long().to(device))

    compare(N, weights)


def test_sparse_tensors(compare):
    def sums(group, device):
        dense = own_values(6, 5, 2)
        dense *= dense[:, :, :1] > 1 - 100 * (dist.get_rank() == 1) + 100 * (dist.get_rank() == 2)
        tensors = [dense.to_sparse(dims).to(device) for dims in (1, 2, 3)]
        for x in tensors:
            dist.all_reduce(x, group=group, async_op=True).get_future().wait()
        return [x.to_dense().cpu() for x in tensors]

    compare(N, sums)


def test_sparse_tensors_of_different_shapes_are_an_error(job):
    def check(rank):
        with pytest.raises(tutti.Error, match="differ in shape|aborted"):
            dist.all_reduce(own_values(3, 4 + rank).to_sparse())

    job(2, check)


def test_receiving_from_any_source(job):
    def received(group):
        rank, messages = dist.get_rank(), []
        for length in 1, 300_000:
            if rank == 0:
                work = dist.irecv(first := torch.empty(length), group=group, tag=length)
                second_source = dist.recv(second := torch.empty(length), group=group, tag=length)
                work.wait()
                messages += sorted([(work._source_rank(), first), (second_source, second)], key=lambda each: each[0])
            else:
                dist.send(own_values(length), 0, group, tag=length)
        return messages

    def check(_):
        torch.testing.assert_close(received(None), received(dist.new_group(backend="gloo")))

    job(N, check)


def some_calls(group, device):
    rank, x = dist.get_rank(), own_values(2, 3).to(device)
    dist.all_reduce(x, group=group)
    dist.broadcast(x[0].double(), 1, group, async_op=True).wait()
    dist.all_gather([x.clone(), x.clone()], x, group)
    (dist.recv if rank else dist.send)(x, 1 - rank, group)
    dist.barrier(group)


def test_the_profiler(compare):
    def events(group, device):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            some_calls(group, device)
        prefix = f"{dist.get_backend(group)}:"
        named = [each for each in profile.events() if each.name.startswith((prefix, "c10d::"))]
        return sorted((each.name.removeprefix(prefix), each.input_shapes) for each in named)

    compare(2, events, assert_same)


def test_work_may_outlast_the_profiler(job):
    stopped = multiprocessing.Semaphore(0)

    def check(rank):
        for _ in range(25):
            x = torch.tensor([1 + rank])
            if rank == 1:
                stopped.acquire()
            with torch.profiler.profile(record_shapes=True) if rank == 0 else contextlib.nullcontext():
                work = dist.all_reduce(x, async_op=True)
            if rank == 0:
                stopped.release()
            work.wait()
            assert x.item() == 3

    job(2, check, on_cpu=True)


def test_work_may_outlast_a_profiler_of_all_threads_and_end_in_the_next(job):
    def profile():
        config = torch.profiler._ExperimentalConfig(profile_all_threads=True)
        return torch.profiler.profile(record_shapes=True, experimental_config=config)

    def check(rank):
        for _ in range(10):
            x = torch.tensor([rank % 2])
            with profile() if rank == 0 else contextlib.nullcontext():
                if rank == 1:
                    dist.recv(torch.empty(1), 0)
                works = [dist.all_reduce(x, dist.ReduceOp.MAX, async_op=True) for _ in range(200)]
            with profile() if rank == 0 else contextlib.nullcontext():
                squatters = [torch.zeros(50_000, dtype=torch.uint8) for _ in range(200)]
                if rank == 0:
                    dist.send(torch.ones(1), 1)
                works[-1].wait()
            assert x.item() == 1 and not any(each.any() for each in squatters)

    job(2, check, on_cpu=True)


def test_modes_and_transforms_do_not_see_the_copies(job, device):
    class Operations(TorchDispatchMode):
        seen = set()

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            self.seen.add(operation.namespace)
            return operation(*args, **kwargs or {})

    def check(rank):
        x, parts = torch.tensor([1.0 + rank], device=device), [torch.zeros(1, device=device) for _ in range(2)]
        with Operations():
            dist.all_gather(parts, x)
        assert Operations.seen == {"c10d"}
        for step in range(100):
            work = dist.all_gather(parts, x + step, async_op=True)
            torch.func.grad(lambda y, work=work: work.wait() * y.sum())(x)
            assert torch.cat(parts).tolist() == [1 + step, 2 + step]

    job(2, check)


def dump_of(dumper, group):
    """The newer releases of PyTorch have a flight recorder for each back end."""
    return dumper(backend=dist.get_backend(group)) if hasattr(native, "FlightRecorderHook") else dumper()


def test_the_flight_recorder(compare):
    def collectives(group, device):
        some_calls(group, device)
        dist.barrier(group)
        found = []
        for dump in (
            pickle.loads(dump_of(native._dump_fr_trace, group)),
            json.loads(dump_of(native._dump_fr_trace_json, group)),
        ):
            entries = [each for each in dump["entries"] if each["process_group"][0] == group.group_name]
            found += [
                (
                    each["profiling_name"].removeprefix(dist.get_backend(group)),
                    each["collective_seq_id"],
                    each["input_sizes"],
                    each["input_dtypes"],
                )
                for each in entries[:3]
            ]
        assert len(found) == 6
        return found

    compare(2, collectives, assert_same)


def test_the_flight_recorder_shows_the_call_that_waits(job, device):
    dumped = multiprocessing.Event()

    def check(rank):
        dist.all_reduce(x := own_values(5).to(device))
        if rank == 1:
            dumped.wait()
        work = dist.broadcast(x, 1, async_op=True)
        dump = pickle.loads(dump_of(native._dump_fr_trace, None))
        dumped.set()
        work.wait()
        last = dump["entries"][-1]
        assert rank == 1 or (last["profiling_name"], last["state"], last["retired"]) == (
            "tutti:broadcast",
            "scheduled",
            False,
        )
        assert dump["pg_config"]["0"]["ranks"] == "[0, 1]"

    job(2, check)


def test_comm_debug_mode(compare):
    def counts(group, device):
        with CommDebugMode() as mode:
            some_calls(group, device)
            summed = functional.all_reduce(own_values(3).to(device), "sum", group).tolist()
        return {str(op): count for op, count in mode.get_comm_counts().items()}, summed

    compare(2, counts, assert_same)


def test_fake_and_meta_tensors(compare):
    def outcomes(group, _):
        """An operation for which PyTorch has no meta kernel raises the same error with every back end."""
        found = []
        for case in COLLECTIVES:
            for mode in FakeTensorMode(), torch.device("meta"):
                try:
                    with mode:
                        outputs, _ = case(lambda rows: torch.empty(rows, 4), group=group, async_op=False)
                    found.append([x.shape for x in outputs])
                except (NotImplementedError, RuntimeError) as error:
                    found.append(type(error))
        assert found[0] == [(2, 4)]
        dist.all_reduce(x := own_values(3), group=group)
        return found, x.round(decimals=3).tolist()

    compare(N, outcomes, assert_same)


@pytest.mark.parametrize("backend", ["tutti", "gloo"])
@pytest.mark.filterwarnings("error:Set timeout")
def test_a_timeout_that_is_set_later(job, backend):
    over = multiprocessing.Event()

    def check(rank):
        group = dist.new_group(backend=backend)
        _set_pg_timeout(timedelta(seconds=0.2), group)
        if rank == 0:
            with pytest.raises(RuntimeError, match="Timed out") as caught:
                dist.all_reduce(own_values(2), group=group)
            assert backend == "gloo" or (caught.type is tutti.Timeout and " timeout " in str(caught.value))
            over.set()
        over.wait()

    job(2, check)


@pytest.mark.parametrize("backend", ["tutti", "gloo"])
def test_the_timeout_of_a_message_begins_with_its_wait(job, backend):
    over = multiprocessing.Event()

    def check(rank):
        group, x = dist.new_group(backend=backend), torch.tensor([1 + rank])
        _set_pg_timeout(timedelta(seconds=0.1), group)
        if rank == 0:
            work = dist.irecv(x, 1, group)
            time.sleep(0.3)
        dist.barrier()
        if rank == 1:
            dist.isend(x, 0, group).wait(timedelta(seconds=60))
        else:
            work.wait(timedelta(seconds=60))
            assert x.item() == 2
            if backend == "tutti":
                with pytest.raises(tutti.Timeout, match="100 ms for rank 1. Timed out"):
                    dist.recv(x, 1, group)
            over.set()
        over.wait()

    job(2, check)


def test_a_split_group(job, device):
    """Gloo's own split hangs at times, so the reference is its groups of the same ranks."""

    def check(rank):
        parts, own, world = [[0, 2], [1]], rank % 2, dist.group.WORLD
        gloo = [dist.new_group(ranks, backend="gloo") for ranks in parts][own]
        part = world.split_group(parts[own], group_name=f"part {own}")
        assert (world.split_group([1, 2], group_name="the rest") is None) == (rank == 0)
        part.allreduce([x := own_values(4).to(device)]).wait()
        dist.all_reduce(wanted := own_values(4), group=gloo)
        torch.testing.assert_close((part.rank(), part.size(), x.cpu()), (gloo.rank(), gloo.size(), wanted))

    job(N, check)


def test_split_group_and_a_mesh_of_a_bound_device(processes, tmp_path, device):
    if device == "cpu" and torch.__version__ < "2.16":
        pytest.skip("this PyTorch splits only groups that are bound to a GPU")

    def check(rank):
        bound = torch.device("cuda:0") if device == "cuda" else None
        dist.init_process_group("tutti", f"file://{tmp_path}/store", rank=rank, world_size=4, device_id=bound)
        part, pair = dist.split_group(split_ranks=[[0, 3], [1, 2]]), dist.new_group([0, 1])
        mesh = dist.device_mesh.init_device_mesh(device, (2, 2))
        x, y = torch.full((2, 1), 10.0**rank, device=device)
        dist.all_reduce(x, group=part)
        dist.all_reduce(y, group=mesh.get_group(0))
        assert (x.item(), y.item()) == ([1001, 110, 110, 1001][rank], [101, 1010][rank % 2])
        assert dist.get_rank(pair) == (rank if rank < 2 else -1)
        dist.destroy_process_group()

    processes(4, check)


@pytest.mark.parametrize("names", [("gloo", "tutti"), ("tutti", "gloo")])
def test_a_device_map_sends_each_tensor_to_its_back_end(processes, tmp_path, device, names):
    def check(rank):
        backends = dict(zip(("cpu", "cuda"), names, strict=True))
        mapping = ",".join(map(":".join, backends.items()))
        dist.init_process_group(mapping, f"file://{tmp_path}/store", rank=rank, world_size=2)
        for place in dict.fromkeys(["cpu", device]):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                dist.all_reduce(x := torch.tensor([1, 2], device=place) + 100 * rank)
            assert x.tolist() == [102, 104]
            assert [each.name for each in profile.events() if each.name.endswith(":all_reduce")] == [
                f"{backends[place]}:all_reduce"
            ]
        dist.destroy_process_group()

    processes(2, check)


def test_a_batch_of_cpu_messages_has_a_work_for_each(job):
    def check(rank):
        batch = [dist.P2POp(dist.isend, own_values(3), 1 - rank), dist.P2POp(dist.irecv, torch.empty(3), 1 - rank)]
        sent, received = dist.batch_isend_irecv(batch)
        assert sent.wait() and received.wait()

    job(2, check, on_cpu=True)


def test_a_batch_has_a_future(job, device):
    def check(rank):
        group, x, y = dist.group.WORLD, torch.tensor([1 + rank], device=device), torch.tensor([0], device=device)
        group._start_coalescing(x.device)
        dist.isend(x, 1 - rank)
        dist.irecv(y, 1 - rank)
        outputs = group._end_coalescing(x.device).get_future().wait()
        assert torch.cat(outputs).tolist() == [1 + rank, 2 - rank] and y.item() == 2 - rank

    job(2, check)
