"""Scripts whose code between the steps matters. A death or a resume must leave each as an undisturbed run does."""

import functools
import shutil

import pytest
import script
import torch
import torch.distributed as dist
import tutti
from script import BATCH, SAMPLES
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import mse_loss
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau
from tutti.torch import Sampler, Trainer
from tutti.torch._training import set_up


class Counter:
    """It has a tensor, and counts how often the loop's body has run."""

    def __init__(self):
        self.count = torch.zeros(1)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@torch.no_grad()
def shrink(model):
    next(model.parameters()).mul_(0.9)


def worker_of(cluster, kind, device, deaths=(), **options):
    """It evaluates and changes weights between its steps, and with FSDP2 learns from a sharded teacher."""

    def worker(slot):
        def at(place):
            if (event := (place, trainer.steps, slot)) in deaths and cluster.once(event):
                script.die()

        def loss_of(batch):
            with torch.no_grad():
                targets = teacher(x[batch]) + y[batch]
            at("forward")
            return mse_loss(model(x[batch]), targets)

        def error_of(place, rows, rank, size):
            at(place)
            return {"error": mse_loss(model(x[rows][rank::size]), y[rows][rank::size])}

        model, teacher = script.wrapped(script.new_model(device), kind, device), script.new_model(device)
        if kind == "fsdp":
            fully_shard(teacher, mesh=model[0].weight.device_mesh)
        x, y = (each.to(device) for each in script.samples())
        optimizer, counter = torch.optim.Adam(model.parameters()), Counter()
        cycle, plateau = OneCycleLR(optimizer, 0.01, total_steps=12), ReduceLROnPlateau(optimizer, "max", patience=1)
        with Trainer(model, optimizer, Sampler(SAMPLES, BATCH), also=[cycle, plateau, counter], **options) as trainer:
            while trainer.steps < 12:
                if trainer.steps % 2 == 0:
                    plateau.step(trainer.evaluate(functools.partial(error_of, "top", slice(20)))["error"])
                counter.count += 1
                shrink(model)
                trainer.step(loss_of)
                cycle.step()
                shrink(model)
            ends = [trainer.evaluate(functools.partial(error_of, end, slice(30, 60 + end))) for end in (0, 1)]
            at("close")
        return script.weights_of(model), counter.count, plateau.last_epoch, ends

    return worker


def assert_same(results, expected):
    torch.testing.assert_close(results, [expected] * 3, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["fsdp", "ddp"])
def test_deaths_and_a_resume_count_nothing_twice(cluster, device, tmp_path, kind):
    options = {"checkpoint_dir": tmp_path / "checkpoints", "checkpoint_every": 4}
    expected, *_ = cluster.run(worker_of(cluster, kind, device, **options), 3)
    deaths = [("forward", 2, 0), ("top", 6, 1), ("forward", 9, 2), (1, 12, 0), ("close", 12, 1)]
    assert_same(cluster.run(worker_of(cluster, kind, device, deaths), 3), expected)
    assert all(map(cluster.has_happened, deaths))
    for step in 8, 12:
        shutil.rmtree(options["checkpoint_dir"] / f"step-{step}")
    assert_same(cluster.run(worker_of(cluster, kind, device, **options), 3), expected)


def test_going_back_to_a_checkpoint_within_an_evaluation(cluster, device, tmp_path):
    expected, *_ = cluster.run(worker_of(cluster, "fsdp", device), 3)
    options = {"checkpoint_dir": tmp_path / "checkpoints", "checkpoint_every": 1}
    assert_same(cluster.run(worker_of(cluster, "fsdp", device, [("top", 6, 0), ("top", 6, 1)], **options), 3), expected)
    assert "goes back to its checkpoint" in cluster.log()


def table_worker(cluster, device, job_bytes):
    """From its third step on, it uses a copy of a broadcast tensor."""

    def worker(slot):
        set_up.JOB_BYTES = job_bytes
        model, table = script.wrapped(script.new_model(device), "ddp", device), torch.full((10_000,), 1.0 + slot)
        dist.broadcast(table, 0)
        x, table = script.samples()[0].to(device), table / 2
        with Trainer(model, torch.optim.SGD(model.parameters()), Sampler(SAMPLES, BATCH)) as trainer:
            while trainer.steps < 4:
                if (trainer.steps, slot) == (1, 1) and cluster.once("death"):
                    script.die()
                loss = trainer.step(lambda batch: model(x[batch]).mean() * (table[0] if trainer.steps > 1 else 1))
        return loss

    return worker


def test_a_large_result_of_the_set_up_is_recorded_or_else_never_trained_on(cluster, device):
    first, second = cluster.run(table_worker(cluster, device, 1 << 20), 2)
    assert first == second
    assert "too large to record" in cluster.first_error(table_worker(cluster, device, 1 << 17), 2)


def test_an_evaluation_gives_all_workers_one_result_and_calls_do_not_nest(cluster, device):
    def worker(_):
        model = script.wrapped(script.new_model(device), "ddp", device)
        arguments = model, torch.optim.SGD(model.parameters()), Sampler(SAMPLES, BATCH)

        def nests(*_):
            with pytest.raises(tutti.InvalidArgument, match="not from within each other"):
                trainer.evaluate(max)

        with Trainer(*arguments) as trainer:
            counts = trainer.evaluate(lambda rank, _: {"cat": 1, "dog": 10} if rank else {"dog": 10, "cat": 1})
            assert counts == {"cat": 3, "dog": 30}
            results = [trainer.evaluate(lambda rank, _: (0.25 if rank else 0, rank), op) for op in ("sum", "min")]
            trainer.evaluate(nests)
        with pytest.raises(tutti.InvalidArgument, match="has one Trainer"):
            Trainer(*arguments)
        return repr(results)

    assert cluster.run(worker, 3) == ["[(0.5, 3), (0.0, 0)]"] * 3


@pytest.mark.parametrize("kind", ["plain", "ddp"])
def test_results_with_different_keys_are_an_error(cluster, device, kind):
    def worker(_):
        model, options = (
            script.wrapped(script.new_model(device), kind, device),
            {"min_size": 2} if kind == "plain" else {},
        )
        with Trainer(model, torch.optim.SGD(model.parameters()), Sampler(SAMPLES, BATCH), **options) as trainer:
            trainer.evaluate(lambda rank, _: {"dog" if rank else "cat": 1})

    assert ["the same keys and shapes from every worker" in each for each in cluster.fail(worker, 2)] == [True] * 2
