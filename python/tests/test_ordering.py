"""Work that is pending behaves as if it had run when it was called, whatever the program does meanwhile.

The reference is Gloo, with each call waited for at once and on contiguous tensors.
"""

import multiprocessing

import pytest
import torch
import torch.distributed as dist
import tutti
from operations import COLLECTIVES, N, ring

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

ROWS, COLUMNS = 40, 5000


def values(seed=0):
    generator = torch.Generator().manual_seed(dist.get_rank() + 10 * seed)
    return torch.randint(-1000, 1000, (ROWS, COLUMNS), generator=generator).float()


def column_major(x):
    return x.t().contiguous().t()


class Maker:
    """Hands out the rows of a tensor in turn, as views or each in memory of its own."""

    def __init__(self, whole, own=None):
        self.made, self._rest, self._own = [], whole, own

    def __call__(self, rows):
        part, self._rest = self._rest[:rows], self._rest[rows:]
        self.made.append(self._own(part) if self._own else part)
        return self.made[-1]


def on_gloo(case, gloo, whole):
    return case(Maker(whole), group=gloo, async_op=False)[0]


def assert_equal(got, wanted, case):
    torch.testing.assert_close([x.cpu() for x in got], list(wanted), rtol=0, atol=0, msg=lambda text: f"{case}: {text}")


@pytest.fixture
def while_pending(device):
    """Runs a function on every rank, of which the others begin only when rank 0 has returned.

    Its work on rank 0 cannot even begin before then, since an earlier collective waits for the others.
    """
    returned = multiprocessing.Barrier(N)

    def run(function):
        if device == "cuda":  # A kernel's first launch waits for every stream.
            function()
            dist.barrier()
        blocker = torch.zeros(1, device=device)
        if dist.get_rank() != 0:
            returned.wait()
        dist.all_reduce(blocker, async_op=True)
        result = function()
        if dist.get_rank() == 0:
            returned.wait()
        return result

    return run


@pytest.mark.parametrize("layout", [torch.clone, column_major])
def test_results_are_in_place_after_a_barrier_and_a_late_wait_changes_nothing(job, device, layout):
    def check(_):
        gloo = dist.new_group(backend="gloo")
        for case in COLLECTIVES:
            whole = layout(values().to(device))
            outputs, work = case(Maker(whole), group=None, async_op=True)
            dist.barrier()
            assert_equal(outputs, on_gloo(case, gloo, values()), case)

            whole.copy_(values(1))
            case(Maker(whole), group=None, async_op=False)
            work.wait()
            assert_equal(outputs, on_gloo(case, gloo, values(1)), case)

    job(N, check)


@pytest.mark.parametrize("layout", [torch.clone, column_major])
def test_a_queued_collective_sees_the_result_of_the_one_before(job, device, while_pending, layout):
    def check(_):
        gloo = dist.new_group(backend="gloo")
        dist.all_reduce(summed := values(), group=gloo)
        for case in COLLECTIVES:
            start = layout(values().to(device))

            def queue_both(case=case, start=start):
                whole = start.clone()
                dist.all_reduce(whole, async_op=True)
                return case(Maker(whole), group=None, async_op=True)

            outputs, work = while_pending(queue_both)
            work.wait()
            assert_equal(outputs, on_gloo(case, gloo, summed.clone()), case)

    job(N, check)


def test_a_channels_last_tensor_is_reduced_twice(job, device):
    def check(_):
        start = values()[:8, :30].reshape(2, 4, 5, 6).contiguous(memory_format=torch.channels_last)
        x, gloo = start.to(device, copy=True), dist.new_group(backend="gloo")
        for _ in range(2):
            dist.all_reduce(x, async_op=True)
            dist.all_reduce(start, group=gloo)
        dist.barrier()
        assert_equal([x], [start], "all_reduce")

    job(2, check)


def replace_data(tensor):
    tensor.data = torch.empty(0, device=tensor.device)


def free_storage(tensor):
    tensor.untyped_storage().resize_(0)


@pytest.mark.parametrize("layout", [torch.clone, column_major])
@pytest.mark.parametrize("spoil", [replace_data, free_storage])
def test_memory_is_kept_while_the_work_is_pending(job, device, while_pending, spoil, layout):
    def check(_):
        gloo, start = dist.new_group(backend="gloo"), values().to(device)
        for case in COLLECTIVES:
            for spoils_outputs in False, True:

                def queue_and_spoil(case=case, spoils_outputs=spoils_outputs):
                    new = Maker(start, lambda part: layout(part).clone())
                    outputs, work = case(new, group=None, async_op=True)
                    spoiled = [x for x in new.made if spoils_outputs or not any(x is output for output in outputs)]
                    shapes = [x.shape for x in spoiled]
                    for x in spoiled:
                        spoil(x)
                    # These take the memory that has been freed, if any has.
                    return outputs, work, [torch.full(shape, -7.5, device=device) for shape in 2 * shapes]

                outputs, work, squatters = while_pending(queue_and_spoil)
                work.wait()
                assert all((x == -7.5).all() for x in squatters), case
                if not spoils_outputs:
                    assert_equal(outputs, on_gloo(case, gloo, values()), case)

    job(N, check)


@pytest.mark.parametrize("spoil", [replace_data, free_storage])
def test_memory_is_kept_while_a_message_is_pending(job, device, spoil):
    spoiled = multiprocessing.Event()

    def check(rank):
        x = values().to(device)
        dist.broadcast(wanted := x.clone(), 0)
        torch.full_like(x, -7.5)
        if rank == 0:
            work = dist.isend(x, 1)
            spoil(x)
            squatter = torch.full_like(wanted, -7.5)
            spoiled.set()
            work.wait()
            assert (squatter == -7.5).all()
        else:
            spoiled.wait()
            dist.recv(x, 0)
            assert x.equal(wanted)

    job(2, check)


def test_leased_memory_is_freed_in_the_end(job):
    def resident_megabytes():
        with open("/proc/self/statm") as figures:
            return int(figures.read().split()[1]) >> 8

    def check(_):
        before = resident_megabytes()
        for _ in range(20):
            work = dist.all_reduce(x := torch.ones(10 << 20), async_op=True)
            free_storage(x)
            work.wait()
        assert resident_megabytes() - before < 5 * 40

    job(2, check)


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_a_tensor_in_shared_memory_stays_there(job, strategy):
    def check(rank):
        torch.multiprocessing.set_sharing_strategy(strategy)
        x = torch.tensor([1, 2]).add(100 * rank).share_memory_()
        dist.all_reduce(x, async_op=True).wait()
        assert x.is_shared() and x.tolist() == [102, 104]

    job(2, check)


def test_tensors_of_one_call_may_share_memory(job, device):
    def results(x, group):
        tied, halves, swapped, gathered, shifted = (x.clone() for _ in range(5))
        rank = dist.get_rank()
        dist.all_reduce_coalesced([tied, tied], group=group)
        dist.all_reduce_coalesced([halves[:3], halves[1:], halves[2:3]], group=group)
        dist.all_to_all_single(swapped, swapped.clone() if group else swapped, group=group)
        dist.all_gather_into_tensor(gathered, gathered.chunk(2)[rank], group=group)
        dist.all_gather_into_tensor(shifted, shifted[1:3].clone() if group else shifted[1:3], group=group)
        return [tied, halves, swapped, gathered, shifted]

    def check(rank):
        x = torch.arange(1.0, 5) + 100 * rank
        got = results(x.to(device), None)
        assert got[0].tolist() == [102, 104, 106, 108]
        assert_equal(got, results(x, dist.new_group(backend="gloo")), "shared memory")

    job(2, check)


def test_autograd_sees_no_change(job, device):
    def gradient(device, group):
        torch.manual_seed(dist.get_rank())
        layer = torch.nn.Conv2d(3, 4, 3).to(device, torch.float64, memory_format=torch.channels_last)
        x = torch.randn(2, 3, 5, 5, dtype=torch.float64).to(device).requires_grad_()
        loss = layer(x).square().sum()
        dist.broadcast(layer.weight.detach(), 0, group)
        loss.backward()
        return x.grad.cpu()

    def check(_):
        torch.testing.assert_close(gradient(device, None), gradient("cpu", dist.new_group(backend="gloo")))
        for case in [*COLLECTIVES, ring]:
            whole = column_major(values().to(device))
            version = whole._version
            case(Maker(whole), group=None, async_op=False)
            assert whole._version == version, case

    job(N, check)


def test_a_view_of_freed_storage_is_refused(job, device):
    def check(rank):
        def messages(new, **_):
            (dist.isend if rank else dist.irecv)(new(2), (rank + 1) % N)

        for case in [*COLLECTIVES, messages]:
            new = Maker(values().to(device))

            def freed(rows, new=new):
                view = new(rows).clone()[:]
                free_storage(view)
                return view

            with pytest.raises(tutti.InvalidArgument, match="freed"):
                case(freed, group=None, async_op=True)
        dist.all_reduce(x := torch.tensor([rank], device=device))
        assert x.item() == 3

    job(N, check)
