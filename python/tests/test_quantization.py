"""Quantised reductions on a process group, and DDP's hook. Each rank pretends to be a host."""

import copy
import os
import pickle

import pytest
import torch
import torch.distributed as dist
import tutti
from torch import nn
from torch.distributed import ReduceOp
from tutti.torch import QuantizedState, quantized, quantized_hook


@pytest.fixture
def hosts(processes, tmp_path, device):
    def run(function, backend="tutti"):
        def rank_main(rank):
            os.environ["TUTTI_HOST_ID"] = f"host{rank}"
            torch.set_num_threads(1)
            dist.init_process_group(backend, init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
            if device == "cuda":
                torch.cuda.set_device(0)
            function(rank)
            dist.destroy_process_group()

        processes(2, rank_main)

    return run


def inputs(device, dtype=torch.float32):
    """Returns a row for each rank."""
    return (2 * torch.rand(2, 640, generator=torch.Generator().manual_seed(1)) - 1).to(device, dtype)


def assert_rounded(got, exact, bits, weight=1.0):
    """Each host's values are at most 1, and their sum at most 2. The rest is for the rounding of 16-bit floats."""
    error = (got.double() - exact.double()).abs().max().item()
    bound = weight * 4 / (2**bits - 2)
    assert bound / 16 < error <= 1.01 * bound + weight * 2 * torch.finfo(got.dtype).eps


def test_each_form_of_reduction_is_rounded_within_the_bound(hosts, device):
    def check(rank):
        for bits, dtype in (8, torch.float32), (4, torch.float32), (4, torch.bfloat16), (4, torch.float16):
            both = inputs(device, dtype)
            exact = both.double().sum(0)
            scaled = dist._make_nccl_premul_sum(3.0)
            for op, weight in (ReduceOp.SUM, 1), (ReduceOp.AVG, 0.5), (scaled, 3):
                dist.all_reduce(whole := both[rank].clone(), quantized(op, bits))
                assert_rounded(whole, weight * exact, bits, weight)
                dist.broadcast(first := whole.clone(), 0)
                assert whole.equal(first)
            dist.reduce_scatter_tensor(half := both.new_empty(320), both[rank], quantized(bits=bits))
            assert_rounded(half, exact.chunk(2)[rank], bits)
            parts = list(both[rank].split([100, 540]))
            work = dist.reduce_scatter(part := parts[rank].clone(), parts, quantized(bits=bits), async_op=True)
            work.wait()
            assert_rounded(part, exact.split([100, 540])[rank], bits)

    hosts(check)


def test_a_residual_has_all_that_was_lost(hosts, device):
    def check(rank):
        both = inputs(device)
        for is_scattered in False, True:
            residual = both.new_zeros(640, 2)[:, 0] if is_scattered else both.new_zeros(640)
            op, results = quantized(ReduceOp.AVG, 4, residual=residual), []
            for _ in range(10):  # No call waits for the one before it.
                results.append(both.new_empty(320) if is_scattered else both[rank].clone())
                if is_scattered:
                    work = dist.reduce_scatter_tensor(results[-1], both[rank], op, async_op=True)
                else:
                    work = dist.all_reduce(results[-1], op, async_op=True)
            work.wait()
            assert residual.any() and both.equal(inputs(device))
            dist.all_reduce(residual, ReduceOp.AVG)
            missing = 10 * both.mean(0) - residual
            torch.testing.assert_close(sum(results), missing.chunk(2)[rank] if is_scattered else missing)

    hosts(check)


def test_on_one_host_nothing_is_lost(job, device):
    def check(rank):
        both = inputs(device)
        own, residual = both[rank].clone(), torch.zeros_like(both[0])
        dist.all_reduce(own, quantized(bits=4, residual=residual))
        assert own.equal(both.sum(0)) and not residual.any()

    job(2, check)


def test_bad_arguments_have_no_effect_and_different_ones_are_an_error(hosts, device):
    def check(rank):
        x = torch.ones(64, device=device)
        fed = quantized(residual=torch.zeros_like(x))
        for words, call in {
            "8 or 4 bits, and not 16": lambda: quantized(bits=16),
            "the op is 8": lambda: quantized(8),
            "only SUM, AVG": lambda: quantized(ReduceOp.MAX),
            "the residual is a bool": lambda: quantized(residual=True),
            "and not PREMUL_SUM": lambda: quantized(dist._make_nccl_premul_sum(2.0), residual=x),
            "type Double": lambda: dist.all_reduce(x.double(), quantized(), async_op=True),
            "only all_reduce and reduce_scatter": lambda: dist.reduce(x, 0, quantized()),
            "sparse": lambda: dist.all_reduce(x.to_sparse(), quantized()),
            "the input has 32": lambda: dist.all_reduce(x[:32], fed),
            "both type": lambda: dist.all_reduce(x.half(), fed),
            "shares memory": lambda: dist.all_reduce(x, quantized(residual=x)),
            "reduces several": lambda: dist.group.WORLD.allreduce_coalesced([x, x.clone()], coalesced(fed)),
            "without a factor": lambda: quantized(ReduceOp.PREMUL_SUM),
            "the process_group is 'x'": lambda: QuantizedState(process_group="x"),
            "not None": lambda: QuantizedState(None),
        }.items():
            with pytest.raises(tutti.InvalidArgument, match=words):
                call()
        dist.all_reduce(x)
        assert x.eq(2).all()
        with pytest.raises(tutti.Error, match="4 bits"):
            dist.all_reduce(x.cpu(), quantized(bits=4 if rank else 8), dist.new_group([0, 1]))

    def coalesced(op):
        options = dist.AllreduceCoalescedOptions()
        options.reduceOp = op
        return options

    hosts(check)


class Linear(nn.Module):
    """Its gradients are its input, whatever its weights. Each parameter is whole blocks, wherever it lies."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(length) for length in (64, 256, 320))

    def forward(self, x):
        return torch.cat(list(self.parts)) @ x

    def take_gradients(self):
        gradients = torch.cat([each.grad for each in self.parts])
        self.zero_grad()
        return gradients


def with_hook(device, state, **options):
    model = nn.parallel.DistributedDataParallel(Linear().to(device), bucket_cap_mb=0.001, **options)
    model.register_comm_hook(state, quantized_hook)
    return model


def test_the_hook_loses_nothing_over_time_though_the_buckets_change(hosts, device):
    def check(rank):
        both = inputs(device)
        for is_view in False, True:
            model = with_hook(device, state := QuantizedState(4), gradient_as_bucket_view=is_view)
            total = 0
            for _ in range(4):
                model(both[rank]).backward()
                total += model.module.take_gradients()
            assert_rounded(total, 4 * both.mean(0), 4, 0.6)
            residual = torch.cat([state._residuals._parts[id(each), False][0] for each in model.parameters()])
            dist.all_reduce(residual, ReduceOp.AVG)
            torch.testing.assert_close(total + residual, 4 * both.mean(0))
            assert len(state._residuals._buckets) > 1 and not copy.deepcopy(state)._residuals._buckets

    hosts(check)


def test_a_spike_does_not_swamp_the_next_step_but_small_values_add_up(hosts, device):
    def check(rank):
        model, own = with_hook(device, QuantizedState(4)), inputs(device)[0] / 20
        own[::32] = 1  # Without feedback, all the others would be rounded to zero.

        def gradients(x):
            model(x).backward()
            return model.module.take_gradients()

        torch.testing.assert_close(sum(gradients(own) for _ in range(30)) / 30, own, rtol=0, atol=0.006)
        gradients(1e5 * inputs(device)[1] if rank else own)
        assert_rounded(gradients(own), own, 4, 0.5)

    hosts(check)


def test_a_copy_of_the_state_has_its_group_or_fails(hosts, device):
    def check(rank):
        both, alone = inputs(device), [dist.new_group([each]) for each in range(2)][rank]
        for copy_of in copy.copy, copy.deepcopy:
            model = with_hook(device, copy_of(QuantizedState(4, process_group=alone)), process_group=alone)
            model(both[rank]).backward()
            assert model.module.take_gradients().equal(both[rank])
        with pytest.raises(tutti.InvalidArgument, match="cannot be pickled"):
            pickle.dumps(QuantizedState(process_group=alone))
        model = with_hook(device, pickle.loads(pickle.dumps(QuantizedState(4, process_group=dist.group.WORLD))))
        model(both[rank]).backward()
        assert_rounded(model.module.take_gradients(), both.mean(0), 4, 0.5)

    hosts(check)


@pytest.mark.parametrize("has_feedback", [True, False])
def test_a_step_that_a_grad_scaler_skips_leaves_no_residual(hosts, device, has_feedback):
    def check(rank):
        model, own = with_hook(device, QuantizedState(4, error_feedback=has_feedback)), inputs(device)[rank]
        overflowing = 1000 * own
        overflowing[0] = torch.inf if rank else 0  # The other buckets are finite.
        results = []
        for x in own, own, overflowing, own:
            model(x).backward()
            results.append(model.module.take_gradients())
        assert results[2][0] == torch.inf and results[2][1:].isfinite().all()
        assert results[3].equal(results[0]) and results[1].equal(results[0]) != has_feedback

    hosts(check)


def test_the_hook_averages_sparse_gradients_exactly(hosts, device):
    def check(rank):
        model = nn.parallel.DistributedDataParallel(nn.Embedding(4, 3, sparse=True).to(device))
        model.register_comm_hook(QuantizedState(4), quantized_hook)
        for _ in range(2):
            model.zero_grad()
            (0.3 * model(torch.tensor([rank], device=device))).sum().backward()
            assert model.module.weight.grad.to_dense()[:, 0].equal(torch.tensor([0.15, 0.15, 0, 0], device=device))

    hosts(check)


def test_the_hook_refuses_to_guess_a_group_and_refuses_float64(hosts, device):
    def check(rank):
        own = inputs(device)[rank]
        model = nn.parallel.DistributedDataParallel(Linear().to(device, torch.float64))
        model.register_comm_hook(QuantizedState(), quantized_hook)
        with pytest.raises(RuntimeError, match="type Double"):
            model(own.double()).backward()
        earlier = with_hook(device, QuantizedState())
        earlier(own).backward()
        alone = [dist.new_group([each]) for each in range(2)][rank]
        earlier(own).backward()  # A later group cannot be this model's.
        model = with_hook(device, QuantizedState(), process_group=alone)
        with pytest.raises(RuntimeError, match="several process groups"):
            model(own).backward()

    hosts(check)


def test_the_hook_refuses_another_back_end(hosts):
    def check(rank):
        model = with_hook("cpu", QuantizedState())
        with pytest.raises(RuntimeError, match='needs the back end "tutti"'):
            model(inputs("cpu")[rank]).backward()

    hosts(check, "gloo")


def test_a_graph_replays_error_feedback(hosts, gpu):
    def check(rank):
        both = inputs("cuda")
        own, residual, total = both[rank].clone(), torch.zeros_like(both[0]), torch.zeros_like(both[0])
        dist.all_reduce(own, quantized(bits=4, residual=residual.clone()))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_reduce(own.copy_(both[rank]), quantized(bits=4, residual=residual))
            total += own
        for _ in range(5):
            graph.replay()
        dist.all_reduce(residual)
        torch.testing.assert_close(total + residual, 5 * both.sum(0))

    hosts(check)


def test_a_communicator_quantizes_arrays_and_tensors(processes, device, free_address):
    def check(rank):
        os.environ.update(TUTTI_HOST_ID=f"host{rank}", TUTTI_RENDEZVOUS=free_address, TUTTI_SECRET="x" * 32)
        os.environ.update(TUTTI_RANK=str(rank), TUTTI_SIZE="2")
        with tutti.init_from_env(device=0 if device == "cuda" else None, timeout=60) as comm:
            both = inputs("cpu")
            comm.do(tutti.all_reduce((result := torch.empty(640)).numpy(), both[rank].numpy(), 2, quantized=8))
            assert_rounded(result, 2 * both.sum(0), 8, 2)

            both = inputs(device, torch.bfloat16)
            source, half = both[rank].clone(), both.new_empty(320)
            both.sum().item()  # A device's buffers must be ready.
            comm.do(
                tutti.reduce_scatter(half, source, quantized=4, error_feedback=True), tutti.all_reduce(source, source)
            )
            exact = both.float().sum(0).chunk(2)[rank]
            assert_rounded(half, exact, 4)
            torch.testing.assert_close(half.float() + source.chunk(2)[rank], exact, rtol=0, atol=0.02)

            x, fixed = torch.ones(64), memoryview(bytes(256)).cast("f")
            for words, op in {
                "8 or 4 bits, and not True": lambda: tutti.all_reduce(x, x, quantized=True),
                "needs quantized": lambda: tutti.all_reduce(x, x, error_feedback=True),
                "and not float64": lambda: tutti.all_reduce(x.double(), x.double(), quantized=8),
                "only an exact sum": lambda: tutti.all_reduce(x, x, "max", quantized=8),
                "no scaled sum": lambda: tutti.all_reduce(x, x + 1, 0.5, quantized=8, error_feedback=True),
                "must not overlap": lambda: tutti.all_reduce(x, x, quantized=8, error_feedback=True),
                "read-only": lambda: tutti.all_reduce(x, fixed, quantized=8, error_feedback=True),
                "must be contiguous": lambda: tutti.all_reduce(x[::2], x[::2]),
                "plain dense": lambda: tutti.send(x.to_sparse(), 0),
            }.items():
                with pytest.raises(tutti.InvalidArgument, match=words):
                    comm.do(op())

    processes(2, check)
