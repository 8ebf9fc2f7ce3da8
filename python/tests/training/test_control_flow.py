"""Loops that branch. A worker that starts anew, or a job that goes back, takes the same branches or raises an error."""

import collections
import shutil

import pytest
import script
import torch
import torch.distributed as dist
from script import BATCH, SAMPLES
from torch.nn.functional import mse_loss
from tutti.torch import Sampler, Trainer


class Notes:
    """What a loop decides by. The best weights are too large to be recorded in each call."""

    def __init__(self):
        self.patience, self.is_hard, self.best = 3, False, torch.zeros(100_000)
        self.recent, self.norms = collections.deque(maxlen=3), []

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Tasks:
    """A model with two losses. A death is the name of a function, a step and a slot."""

    def __init__(self, cluster, kind, device, slot, deaths):
        self.cluster, self.slot, self.deaths, self.notes = cluster, slot, deaths, Notes()
        self.model = script.wrapped(script.new_model(device), kind, device)
        self.x, self.y = (each.to(device) for each in script.samples())
        self.optimizer, self.trainer = torch.optim.SGD(self.model.parameters(), 0.1), None

    def at(self, place):
        if (event := (place, self.trainer.steps, self.slot)) in self.deaths and self.cluster.once(event):
            script.die()

    def first(self, batch):
        self.at("first")
        return mse_loss(self.model(self.x[batch]), self.y[batch])

    def second(self, batch):
        self.at("second")
        return mse_loss(self.model(self.x[batch]), -self.y[batch])

    def validate(self, rank, size):
        dist.all_reduce(samples := torch.tensor(len(self.x[rank::size])))
        return {"sum": self.model(self.x[rank::size]).sum() / samples}

    def test(self, rank, size):
        self.at("test")
        return self.validate(rank, size)


def worker_of(cluster, kind, device, loop, deaths=(), **options):
    def worker(slot):
        tasks = Tasks(cluster, kind, device, slot, deaths)
        arguments = tasks.model, tasks.optimizer, Sampler(SAMPLES, BATCH)
        with Trainer(*arguments, also=[tasks.notes], **options) as tasks.trainer:
            loop(tasks, tasks.trainer)
        return tasks.trainer.steps, script.weights_of(tasks.model)

    return worker


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def stop_early_at_the_top(tasks, trainer):
    while trainer.steps < 100:
        if trainer.steps % 2 == 0:
            trainer.evaluate(tasks.validate)
            tasks.notes.patience -= 1
            if tasks.notes.patience == 0:
                break
        trainer.step(tasks.first)
    trainer.evaluate(tasks.test)


def stop_early_at_the_bottom(tasks, trainer):
    while trainer.steps < 100 and tasks.notes.patience > 0:
        trainer.step(tasks.first)
        if trainer.steps in (1, 2, 4):
            trainer.evaluate(tasks.validate)
            tasks.notes.patience -= 1
    trainer.evaluate(tasks.test)


def stop_at_a_rate_or_a_full_deque(tasks, trainer):
    while trainer.steps < 100:
        if trainer.steps % 2 == 0:
            result = trainer.evaluate(tasks.validate)
            tasks.notes.recent.append(result)
            tasks.optimizer.param_groups[0]["lr"] /= 10
            if len(tasks.notes.recent) == 3 or tasks.optimizer.param_groups[0]["lr"] < 5e-4:
                break
        trainer.step(tasks.first)
    trainer.evaluate(tasks.test)


def switch_after_an_evaluation(tasks, trainer):
    """The evaluation before the loop has the same function as the one within it."""
    trainer.evaluate(tasks.validate)
    while trainer.steps < 4:
        trainer.step(tasks.first if tasks.notes.is_hard else tasks.second)
        if trainer.steps == 2:
            tasks.notes.is_hard = bool(trainer.evaluate(tasks.validate))
    trainer.evaluate(tasks.test)


def switch_by_what_apply_has_kept(tasks, trainer):
    def apply():
        tasks.notes.norms.append(torch.tensor(1.0))
        tasks.optimizer.step()

    while trainer.steps < 4:
        trainer.step(tasks.second if len(tasks.notes.norms) % 2 else tasks.first, apply)
        if trainer.steps % 4 == 0:
            assert sum(tasks.notes.norms) == 4
            tasks.notes.norms = []
    trainer.evaluate(tasks.test)


LOOPS = [
    stop_early_at_the_top,
    stop_early_at_the_bottom,
    stop_at_a_rate_or_a_full_deque,
    switch_after_an_evaluation,
    switch_by_what_apply_has_kept,
]


@pytest.mark.parametrize("loop", LOOPS)
def test_deaths_and_a_resume_take_the_same_branches(cluster, device, tmp_path, loop):
    options = {"checkpoint_dir": tmp_path / "checkpoints", "checkpoint_every": 2}
    expected = cluster.run(worker_of(cluster, "ddp", device, loop, **options), 2)
    assert expected[0][0] == 4
    deaths = [("first", 2, 1), ("test", 4, 0)]
    assert_same(cluster.run(worker_of(cluster, "ddp", device, loop, deaths), 2), expected)
    assert all(map(cluster.has_happened, deaths))
    shutil.rmtree(options["checkpoint_dir"] / "step-4")
    assert_same(cluster.run(worker_of(cluster, "ddp", device, loop, **options), 2), expected)


def switch_by_steps(tasks, trainer):
    while trainer.steps < 10:
        trainer.step(tasks.first if trainer.steps < 6 else tasks.second)
        if trainer.steps == 9:
            tasks.at("between")
            assert list(trainer.evaluate(tasks.validate)) == ["sum"]


def test_a_survivors_call_is_not_run_at_an_earlier_step(cluster, device, tmp_path):
    """One job goes back from a step with another function, and one from its first evaluation."""
    expected = cluster.run(worker_of(cluster, "fsdp", device, switch_by_steps), 3)
    for place, step in ("second", 7), ("between", 9):
        options = {"checkpoint_dir": tmp_path / place, "checkpoint_every": 5}
        worker = worker_of(cluster, "fsdp", device, switch_by_steps, [(place, step, 1), (place, step, 2)], **options)
        assert_same(cluster.run(worker, 3), expected)
        assert "goes back to its checkpoint" in cluster.log()


def three_steps_in_a_pass(tasks, trainer):
    while trainer.steps < 9:
        for function in tasks.first, tasks.first, tasks.second:
            trainer.step(function)


@pytest.mark.parametrize("death", [("first", 4, 1), ("second", 5, 1)], ids=["first", "second"])
def test_a_replacement_that_is_out_of_step_raises(cluster, device, death):
    error = cluster.first_error(worker_of(cluster, "ddp", device, three_steps_in_a_pass, [death]), 2)
    assert "after 5 steps" in error and "calls step once in each pass" in error


def test_a_job_that_resumes_out_of_step_raises(cluster, device, tmp_path):
    worker = worker_of(
        cluster, "ddp", device, three_steps_in_a_pass, checkpoint_dir=tmp_path / "run", checkpoint_every=5
    )
    cluster.run(worker, 2)
    shutil.rmtree(tmp_path / "run" / "step-9")
    assert ["calls step once in each pass" in each for each in cluster.fail(worker, 2)] == [True] * 2
