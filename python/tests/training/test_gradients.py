"""How a Trainer's gradients travel: in shareable memory, and quantised with error feedback."""

import os
import resource

import pytest
import script
import torch
import torch.distributed as dist
import tutti
from mappings import allocation_of
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import ProcessGroupAllocReduceScatter
from tutti.torch import QuantizedState, Sampler, Trainer, quantized_hook
from tutti.torch._training import reducers

CAN_QUANTIZE_HSDP = hasattr(FSDPModule, "set_custom_all_reduce")
KINDS = "plain", "ddp", "fsdp"
HSDP = pytest.param("hsdp", marks=pytest.mark.skipif(not CAN_QUANTIZE_HSDP, reason="this PyTorch has no hook for it"))


class Loop:
    """Every step has the same exact gradient. So two steps have the same rounded one only if their residuals agree."""

    def __init__(self, kind, device, **options):
        inner = nn.Sequential(nn.Linear(32, 8, bias=False), nn.Linear(8, 8, bias=False)).to(device)
        for seed, parameter in enumerate(inner.parameters()):
            parameter.data.copy_(torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed)))
        self.x = torch.randn(1, 32, generator=torch.Generator().manual_seed(2)).to(device)
        self.model, self.weight = script.wrapped(inner, kind, device), lambda: inner[0].weight
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0)
        self.options = options | ({"min_size": 2} if kind == "plain" else {})

    def trainer(self, **options):
        return Trainer(self.model, self.optimizer, Sampler(64, 8), **self.options | options)

    def loss_of(self, _):
        return self.model(self.x).sum()

    def gradient(self):
        gradient = self.weight().grad
        return gradient.to_local() if hasattr(gradient, "to_local") else gradient

    def train(self, steps, **options):
        gradients = []
        with self.trainer(**options) as trainer:
            for _ in range(steps):
                trainer.step(self.loss_of)
                gradients.append(self.gradient().to("cpu", copy=True))
        return torch.stack(gradients)


@pytest.fixture
def two_hosts(cluster, store):
    """Runs a worker on the fewest ranks that its kind of model needs."""
    return lambda worker, kind: cluster.run(worker, 4 if kind == "hsdp" else 2, hosts=2, TUTTI_RENDEZVOUS="", **store)


def watch_sources(kind, loop):
    """Returns a list, which gets the address and the allocation of what each step reduces."""
    seen = []

    def note(source):
        seen.append((source.data_ptr(), allocation_of(source.data_ptr())))

    def watch(owner, name, source_of):
        original = getattr(owner, name)
        setattr(owner, name, lambda *given, **named: (note(source_of(*given, **named)), original(*given, **named))[1])

    if kind == "plain":
        watch(reducers, "all_reduce", lambda _, source, **__: source)
    elif kind == "ddp":
        loop.model.register_comm_hook(None, lambda _, bucket: (note(bucket.buffer()), allreduce_hook(None, bucket))[1])
    else:
        watch(ProcessGroupAllocReduceScatter, "__call__", lambda _, input_tensor, **__: input_tensor)
    return seen


@pytest.mark.parametrize("kind", KINDS)
def test_cpu_gradients_travel_in_shareable_memory_that_is_reused_and_never_lent(cluster, kind):
    def worker(_):
        loop, kept = Loop(kind, "cpu"), []
        seen = watch_sources(kind, loop)
        with loop.trainer() as trainer:
            while trainer.steps < 6:
                trainer.step(loop.loss_of)
                kept.append(loop.gradient())
                assert not allocation_of(kept[-1].data_ptr()) and "DDP_DISABLE_COMM_MEM" not in os.environ
        addresses, allocations = zip(*seen, strict=True)
        assert all(allocations) and len(set(allocations[2:])) == 1
        if kind != "ddp":  # DDP's buckets belong to the model.
            assert allocation_of(addresses[-1]) != allocations[-1]

    cluster.run(worker, 2)


def test_gradients_that_are_views_of_ddps_buckets_are_not_shared_with_a_child(cluster):
    def worker(_):
        loop = Loop("ddp", "cpu")
        loop.model.gradient_as_bucket_view = True
        last = loop.train(3)[-1]
        if (child := os.fork()) == 0:
            loop.gradient().zero_()
            os._exit(0)
        os.waitpid(child, 0)
        assert last.any() and loop.gradient().equal(last)

    cluster.run(worker, 2)


def test_a_gradient_that_the_script_keeps_stays_as_it_was(cluster, device):
    def worker(_):
        model = nn.Conv2d(2, 3, 2).to(device, memory_format=torch.channels_last)
        optimizer, kept = torch.optim.SGD(model.parameters()), []
        with Trainer(model, optimizer, Sampler(8, 4), min_size=2) as trainer:
            while trainer.steps < 3:
                trainer.step(lambda _: (trainer.steps + 1) * model(torch.ones(1, 2, 2, 2, device=device)).sum())
                kept.append(model.bias.grad)
                assert model.weight.grad.stride() == model.weight.stride()
                assert model.weight.grad.eq(trainer.steps).all()
        assert [each.tolist() for each in kept] == [[1] * 3, [2] * 3, [3] * 3]

    cluster.run(worker, 2)


@pytest.mark.parametrize("kind", [*KINDS, HSDP])
def test_error_feedback_makes_up_for_the_rounding(two_hosts, device, kind):
    def worker(_):
        loop = Loop(kind, device, micro_batch_size=1)
        fed, unfed = loop.train(12, quantized=4), loop.train(2, quantized=4, error_feedback=False)
        fine, exact = loop.train(1, quantized=8)[0], loop.train(1)[0]  # A Trainer leaves the model exact.
        error = (unfed[0] - exact).norm()
        assert unfed[0].equal(unfed[1]) and 0 < (fine - exact).norm() < error / 8
        assert (fed.mean(0) - exact).norm() < error / 4

    two_hosts(worker, kind)


class Experts(nn.Sequential):
    """The gradient of the chosen expert is the input, and the other has none."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ParameterList(torch.zeros(4, 32) for _ in range(2))

    def forward(self, x, chosen):
        return (self.experts[chosen] * x).sum()


@pytest.mark.parametrize("kind", [*KINDS, HSDP])
def test_a_residual_stays_with_its_parameter_and_does_not_outlast_a_spike(two_hosts, device, kind):
    def worker(_):
        inner, x = Experts().to(device), torch.randn(2, 4, 32, generator=torch.Generator().manual_seed(1)).to(device)
        model = script.wrapped(inner, kind, device)
        if kind == "ddp":
            model.find_unused_parameters = True
        optimizer, sizes = torch.optim.SGD(model.parameters(), lr=0), {"min_size": 2} if kind == "plain" else {}

        def error_of(source, chosen):
            trainer.step(lambda _: model(source, chosen))
            gradient = inner.experts[chosen].grad
            return (gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient) - source

        with Trainer(model, optimizer, Sampler(64, 8), quantized=4, **sizes) as trainer:
            errors = torch.stack([torch.stack([error_of(x[each], each) for each in range(2)]) for _ in range(10)])
            assert errors.mean(0).norm() < errors[0].norm() / 4
            error_of(1e5 * x[1], 0)
            assert error_of(x[0], 0).norm() < x[0].norm() / 5

    two_hosts(worker, kind)


@pytest.mark.parametrize("kind", KINDS)
def test_residuals_reach_a_step_only_from_one_that_was_applied(cluster, device, kind):
    def worker(slot):
        loop, scaler, gradients = Loop(kind, device), torch.amp.GradScaler(device, init_scale=1), {}

        def loss_of(batch):
            return scaler.scale(loop.loss_of(batch))

        def apply():
            if trainer.steps == 2:
                loop.optimizer.zero_grad()
            else:
                scaler.step(loop.optimizer)
                scaler.update(2.0 if trainer.steps == 4 else None)

        def die_at(place, step):
            if (slot, trainer.steps) == (1, step) and cluster.once(place):
                script.die()

        with loop.trainer(quantized=4, also=[scaler]) as trainer:
            finish = trainer._job.member.vote
            # The other worker has then reduced all its gradients, and cannot commit them.
            trainer._job.member.vote = lambda *failure: (die_at("vote", 7), finish(*failure))[1]
            while (step := trainer.steps) < 12:
                trainer.step(loss_of, apply)
                gradients[step] = None if step == 2 or slot else loop.gradient().to("cpu", copy=True)
                die_at("between", 10)
        return slot, gradients

    gradients = dict(cluster.run(worker, 2, hosts=2))[0]
    fresh = [step for step, each in gradients.items() if each is not None and each.equal(gradients[0])]
    # A plain model's workers keep their residuals if another dies between two steps.
    assert fresh == [0, 3, 5, 7] + [10] * (kind != "plain")
    assert cluster.has_happened("vote") and cluster.has_happened("between")


def test_a_checkpoint_has_no_residuals_and_opens_with_any_choice(cluster, device, tmp_path):
    def first_gradient(**options):
        def worker(_):
            return Loop("plain", device, checkpoint_dir=tmp_path / "run").train(2, **options)[0]

        return cluster.run(worker, 2, hosts=2)[0]

    rounded, exact, again = first_gradient(quantized=4), first_gradient(), first_gradient(quantized=4)
    assert again.equal(rounded) and not exact.equal(rounded) and (tmp_path / "run" / "step-6").exists()


@pytest.mark.parametrize("kind", ["plain", "ddp"])
def test_a_worker_with_another_choice_is_refused(cluster, device, kind):
    cluster.start(lambda slot: Loop(kind, device).train(2, quantized=8 if slot else 4), 2)
    cluster.wait_until(lambda: any(each.startswith("InvalidArgument") for each in cluster.errors()))
    assert any("quantized=8" in each and "quantized=4" in each for each in cluster.errors())


def test_a_plain_model_trains_on_in_ordinary_memory_when_it_has_no_descriptors_left(cluster):
    def worker(_):
        loop = Loop("plain", "cpu")
        with loop.trainer() as trainer:
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)

            def alloc_without_descriptors(size):
                resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
                try:
                    return tutti.alloc(size)
                finally:
                    resource.setrlimit(resource.RLIMIT_NOFILE, limits)

            reducers.alloc = alloc_without_descriptors
            trainer.step(loop.loss_of)
        return loop.gradient()

    alone = Loop("plain", "cpu")
    alone.loss_of(None).backward()
    torch.testing.assert_close(cluster.run(worker, 2), [alone.gradient()] * 2)
    assert cluster.log().count("travel in ordinary memory") == 2


def test_the_constructor_refuses_what_cannot_be_quantized(cluster, device):
    def refuses(words, model, quantized=8):
        with pytest.raises(tutti.InvalidArgument, match=words):
            Trainer(model, torch.optim.SGD(model.parameters()), Sampler(8, 4), quantized=quantized)

    def ddp(state=None, hook=None):
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4).to(device))
        if hook:
            model.register_comm_hook(state, hook)
        return model

    def sharded(*shape):
        mesh = init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        return fully_shard(nn.Linear(4, 4).to(device), mesh=mesh)

    def worker(_):
        dist.init_process_group("tutti")
        refuses("8 or 4 bits, and not 2", ddp(), 2)
        refuses("weight is torch.float64", ddp().double())
        refuses("give the Trainer quantized", ddp(QuantizedState(), quantized_hook), None)
        refuses("register none", ddp(None, lambda state, bucket: None))
        (model := sharded(2)).set_custom_reduce_scatter(object())
        refuses("custom reduce-scatter", model)
        (model := sharded(2)).set_gradient_divide_factor(3)
        refuses("set_gradient_divide_factor", model)
        if not CAN_QUANTIZE_HSDP:
            refuses("no hook with which to quantize HSDP", sharded(2, 1))

    cluster.run(worker, 2)
