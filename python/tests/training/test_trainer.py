"""Ordinary loops in a Trainer, against plain PyTorch on the same global batches."""

import io
import os
import signal
import subprocess
import sys
import time

import pytest
import script
import torch
import torch.distributed as dist
import tutti
from script import BATCH, SAMPLES, Script
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader
from tutti.torch import Sampler, Trainer

KINDS = "plain", "ddp", "fsdp"


class Loop:
    """The parts of script.reference, with a Trainer. Its 3 workers have shares of 7, 7 and 8 samples."""

    def __init__(self, kind, device, is_complete=True, **options):
        self.model = script.wrapped(script.new_model(device), kind, device)
        self.optimizer, self.scheduler = script.new_optimizer(self.model)
        self.x, self.y = (each.to(device) for each in script.samples())
        self.options = options | ({"min_size": 3} if kind == "plain" and is_complete else {})

    def trainer(self, also=()):
        return Trainer(
            self.model, self.optimizer, Sampler(SAMPLES, BATCH), also=[self.scheduler, *also], **self.options
        )

    def loss_of(self, batch):
        return mse_loss(self.model(self.x[batch]), self.y[batch])

    def apply(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()

    def train(self, steps, loss_of=None):
        with self.trainer() as trainer:
            while trainer.steps < steps:
                trainer.step(loss_of or self.loss_of, self.apply)
                self.scheduler.step()
        return script.weights_of(self.model)


def assert_as_one_process(cluster, device, worker, loss_of=None):
    (expected,) = cluster.run(lambda _: script.reference(device, 6, loss_of), 1)
    torch.testing.assert_close(cluster.run(worker, 3), [expected] * 3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_closure_that_calls_backward_on_early_micro_batches(cluster, device, kind):
    def worker(_):
        def loss_of(batch):
            *early, last = batch.tensor_split(3)
            for part in early:
                (loop.loss_of(part) * len(part) / len(batch)).backward()
            return loop.loss_of(last) * len(last) / len(batch)

        return (loop := Loop(kind, device)).train(6, loss_of)

    assert_as_one_process(cluster, device, worker)


def test_a_closure_that_calls_backward_and_gives_a_weight_is_an_error(cluster, device):
    """Its own backward passes have been weighted by samples, before its weight was known."""

    def worker(_):
        def loss_of(batch):
            (loop.loss_of(batch) / 2).backward()
            return loop.loss_of(batch) / 2, len(batch)

        (loop := Loop("plain", device, is_complete=False)).train(1, loss_of)

    (error,) = cluster.fail(worker, 1)
    assert "called backward before it gave its weight" in error


def padded_loss(model, x, y):
    is_token = y > 0.3
    return ((model(x) - y).square() * is_token).sum() / is_token.sum().clamp(min=1), is_token.sum()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("micro_batch_size", [None, 2])
def test_a_mean_over_padded_tokens(cluster, device, kind, micro_batch_size):
    def worker(_):
        loop = Loop(kind, device, micro_batch_size=micro_batch_size)
        return loop.train(6, lambda batch: padded_loss(loop.model, loop.x[batch], loop.y[batch]))

    assert_as_one_process(cluster, device, worker, lambda *arguments: padded_loss(*arguments)[0])


@pytest.mark.parametrize("kind", ["plain", "fsdp"])
def test_skipping_apply_to_accumulate_is_an_error(cluster, device, kind):
    def worker(_):
        with (loop := Loop(kind, device)).trainer() as trainer:
            trainer.step(loop.loss_of, loop.optimizer.zero_grad)
            trainer.step(lambda batch: loop.loss_of(batch) * torch.inf, lambda: None)  # as a GradScaler skips
            trainer.step(loop.loss_of)
            trainer.step(loop.loss_of, lambda: None)
            with pytest.raises(tutti.InvalidArgument, match="use a larger batch and micro_batch_size"):
                trainer.step(loop.loss_of)
            return trainer.steps

    assert cluster.run(worker, 3) == [4] * 3


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_second_optimizer_cannot_accumulate_either(cluster, device, kind):
    def worker(_):
        loop = Loop(kind, device)
        parameters = list(loop.model.parameters())
        first, second = torch.optim.SGD(parameters[:2]), torch.optim.SGD(parameters[2:])
        also = [second, torch.amp.GradScaler(device, enabled=False)]
        with Trainer(loop.model, first, Sampler(SAMPLES, BATCH), also=also) as trainer:
            trainer.step(loop.loss_of, lambda: (first.step(), second.zero_grad()))
            trainer.step(loop.loss_of)
            with pytest.raises(tutti.InvalidArgument, match="did not step an optimizer"):
                trainer.step(loop.loss_of)
            return trainer.steps

    assert cluster.run(worker, 2) == [2] * 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_scheduler_that_sees_each_workers_own_loss_is_found(cluster, device, kind):
    def worker(_):
        loop, own = Loop(kind, device), []
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(loop.optimizer)
        with loop.trainer([plateau]) as trainer:
            while trainer.steps < 6:
                trainer.step(lambda batch: (own.append(loop.loss_of(batch)), own[-1])[1])
                plateau.step(own[-1].item())

    errors = cluster.fail(worker, 3)
    assert len(errors) == 3 and all(
        "after 1 steps, the workers differ in ReduceLROnPlateau.best (" in each for each in errors
    )


def scaled_worker(cluster, kind, device, is_in_also):
    def worker(slot):
        loop, scaler = Loop(kind, device), torch.amp.GradScaler(device, growth_interval=1)

        def apply():
            scaler.unscale_(loop.optimizer)
            nn.utils.clip_grad_norm_(loop.model.parameters(), 0.5)
            scaler.step(loop.optimizer)
            scaler.update()

        with loop.trainer([scaler] * is_in_also) as trainer:
            while trainer.steps < 6:
                if (trainer.steps, slot) == (3, 1) and cluster.once("death"):
                    script.die()
                trainer.step(lambda batch: scaler.scale(loop.loss_of(batch)), apply)
                loop.scheduler.step()
        return script.weights_of(loop.model)

    return worker


@pytest.mark.parametrize("kind", KINDS)
def test_a_grad_scaler_must_be_in_also(cluster, device, kind):
    assert_as_one_process(cluster, device, scaled_worker(cluster, kind, device, True))
    errors = cluster.fail(scaled_worker(cluster, kind, device, False), 3)
    assert errors and all("GradScaler" in each for each in errors)
    assert kind == "fsdp" or all("the workers differ in" in each for each in errors)


def test_a_new_trainer_on_a_loaded_model_goes_on_in_the_data(cluster, device):
    def first(_):
        (loop := Loop("plain", device)).train(3)
        torch.save([each.state_dict() for each in (loop.model, loop.optimizer, loop.scheduler)], file := io.BytesIO())
        return file.getvalue()

    def second(_):
        loop = Loop("plain", device)
        for each, state in zip(
            (loop.model, loop.optimizer, loop.scheduler), torch.load(io.BytesIO(saved)), strict=True
        ):
            each.load_state_dict(state)
        return loop.train(6)

    saved, *_ = cluster.run(first, 3)
    assert_as_one_process(cluster, device, second)


def test_an_optimizer_from_elsewhere_needs_a_start_step(cluster, device):
    def worker(_):
        loop = Loop("plain", device)
        for step in range(2):
            loop.optimizer.zero_grad()
            loop.loss_of(Sampler(SAMPLES, BATCH).share(step)).backward()
            loop.apply()
            loop.scheduler.step()
        with pytest.raises(tutti.InvalidArgument, match="give start_step"):
            loop.trainer()
        loop.options["start_step"] = 2
        return loop.train(6)

    assert_as_one_process(cluster, device, worker)


@pytest.mark.parametrize(
    "kind, place", [("plain", "forward"), ("plain", "between"), ("fsdp", "forward"), ("ddp", "between")]
)
def test_a_worker_that_hangs_is_evicted_and_joins_again(cluster, device, kind, place):
    def hang():
        cluster_log = cluster.output / "log"
        while "has evicted this member" not in cluster_log.read_text():
            time.sleep(0.05)

    def worker(slot):
        options = {"timeout": 5, "name": f"worker{slot}"} | ({"min_size": 3} if kind == "plain" else {})
        return Script(cluster.once, kind, device, 6, {(place, 3, 0): hang}, options=options)()["weights"]

    assert_as_one_process(cluster, device, worker)
    assert cluster.statuses == [0] * 3 and "alive but late" in cluster.log()


@pytest.mark.parametrize("kind", ["plain", "fsdp"])
def test_without_a_timeout_a_warning_names_a_worker_that_hangs(cluster, device, kind):
    def hang():
        while "alive but late" not in (cluster.output / "log").read_text():
            time.sleep(0.05)

    def worker(_):
        options = {"name": str(os.getpid())} | ({"min_size": 3} if kind == "plain" else {})
        return Script(cluster.once, kind, device, 6, {("forward", 3, 1): hang}, options=options)()["changes"][
            -1
        ].members[1]

    (name,) = set(cluster.run(worker, 3, TUTTI_SILENCE_LIMIT="1s"))
    assert (f"late=[{name}]" if kind == "plain" else "late=[1]") in cluster.log() and "evicted" not in cluster.log()


SLEEPER = """
import os, pathlib, sys, time, torch
from tutti.torch import Sampler, Trainer

done, model = pathlib.Path(sys.argv[1]), torch.nn.Linear(1, 1)

def have_others_ended():
    return [os.path.exists(f"/proc/{each.name}") for each in done.iterdir()] == [False, False]

def loss_of(batch):
    while os.environ["RANK"] == "0" and not have_others_ended():
        time.sleep(0.05)
    return model(batch[:, None].float()).mean()

optimizer = torch.optim.SGD(model.parameters())
with Trainer(model, optimizer, Sampler(9, 3), timeout=5, name=os.environ["RANK"], on_change=print) as trainer:
    while trainer.steps < 5:
        trainer.step(loss_of)
(done / str(os.getpid())).touch()
"""


def test_a_job_that_is_done_succeeds_though_an_evicted_worker_wakes_afterwards(tmp_path):
    command = ["tutti", "run", "-n", "3", "--elastic", "--respawn", "--", sys.executable, "-c", SLEEPER, tmp_path]
    ran = subprocess.run(command, env=script.environment(), capture_output=True, text=True, timeout=120, check=False)
    assert ran.returncode == 0 and "left=['0']" in ran.stdout and "JobOver" in ran.stderr, ran.stderr


def test_a_newcomer_catches_up_with_an_evaluation(cluster, device):
    (expected,) = cluster.run(lambda _: script.reference(device, 12), 1)
    worker = Script(
        cluster.once, "plain", device, events=[("evaluation", 4, 0)], has_loader=True, options={"min_size": 3}
    )
    results = cluster.run(worker, 3)
    torch.testing.assert_close([each["weights"] for each in results], [expected] * 3)
    assert [each["history"][4] for each in results] == [results[0]["history"][4]] * 3


def test_one_worker_is_the_writer_of_each_step(cluster, device):
    def worker(slot):
        with (loop := Loop("fsdp", device)).trainer() as trainer:
            while trainer.steps < 6:
                if (trainer.steps, slot) in ((2, 0), (4, 1)) and cluster.once(slot):
                    script.die()
                trainer.step(loop.loss_of)
                if trainer.is_writer:
                    with (cluster.output / "steps").open("a") as file:
                        print(trainer.steps, file=file)

    cluster.run(worker, 3)
    assert (cluster.output / "steps").read_text().split() == list("123456")


def test_a_replacement_gets_the_results_of_the_scripts_first_collectives(cluster, device):
    def worker(slot):
        loop = Loop("fsdp", device)
        dist.broadcast_object_list(settings := [os.getpid()], src=0)
        dist.all_reduce(total := torch.tensor([1.0 + slot], device=device))
        dist.barrier()
        with loop.trainer() as trainer:
            while trainer.steps < 3:
                if (trainer.steps, slot) == (1, 0) and cluster.once("death"):
                    script.die()
                trainer.step(loop.loss_of)
        return settings[0], total.item()

    (result,) = set(cluster.run(worker, 3))
    assert result[1] == 6 and cluster.statuses.count(-signal.SIGKILL) == 1


def test_ranks_that_evaluate_different_numbers_of_batches_get_an_error(cluster, device):
    def worker(_):
        with (loop := Loop("fsdp", device, replacement_timeout=1)).trainer() as trainer:
            trainer.evaluate(lambda rank, _: [loop.loss_of([0]) for _ in range(1 + rank)][0])

    assert any("AllGather" in each for each in cluster.fail(worker, 2))


def test_the_constructor_refuses_what_is_not_supported(cluster, device):
    def refuses(words, model, parameters=None, data=None, **options):
        with pytest.raises(tutti.InvalidArgument, match=words):
            Trainer(model, torch.optim.SGD(parameters or model.parameters()), data or Sampler(8, 4), **options)

    def worker(_):
        dist.init_process_group("tutti")
        mesh, new, ddp = (
            init_device_mesh(device, (2,)),
            lambda: script.new_model(device),
            nn.parallel.DistributedDataParallel,
        )
        refuses("needs no init_process_group", new())
        refuses("fully_shard on the whole model", parallelize_module(new(), mesh, {"0": ColwiseParallel()}))
        model = new()
        refuses("ignores 0.bias", fully_shard(model, mesh=mesh, ignored_params={model[0].bias}))
        model, early = (model := new()), list(model.parameters())
        refuses("make it after fully_shard", fully_shard(model, mesh=mesh), early)
        refuses("only around the whole model", nn.Sequential(ddp(new())))
        refuses("other than the default", ddp(new(), process_group=dist.new_group([0, 1])))
        refuses("use a multiple of 2", model, data=Sampler(8, 1))
        refuses("use a multiple of 2", model, data=Sampler(8, 3), micro_batch_size=1)
        refuses("are for plain models", model, min_size=2)
        refuses("as its batch_sampler", model, data=DataLoader(range(8), batch_size=2))
        refuses("need a checkpoint_dir", model, checkpoint_every=5)
        refuses("checkpoint_every is 0", model, checkpoint_dir=cluster.output, checkpoint_every=0)
        refuses("cannot make the checkpoint_dir", model, checkpoint_dir=cluster.output / "log" / "x")
        refuses("do not share the checkpoint_dir", model, checkpoint_dir=cluster.output / f"of {os.getpid()}")

    cluster.run(worker, 2)
