"""FSDP2, HSDP and DDP jobs that lose ranks. The reference is an undisturbed run, checked against plain PyTorch."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest
import script
import torch
from script import Script, pause
from tutti.torch import Sampler, Trainer

KINDS = "fsdp", "hsdp", "ddp"


def assert_same(results, expected, size=4):
    assert len(results) == size
    for result in results:
        torch.testing.assert_close(result["weights"], expected["weights"], rtol=0, atol=0)
        assert result["history"].items() <= expected["history"].items()


@pytest.mark.parametrize("kind", KINDS)
def test_an_undisturbed_job_trains_as_one_process_does(cluster, device, kind):
    (expected,) = cluster.run(lambda _: script.reference(device, 12), 1)
    for result in cluster.run(Script(cluster.once, kind, device, options={"micro_batch_size": 2}), 4):
        torch.testing.assert_close(result["weights"], expected)
        assert result["history"][12][1]["count"] == 3 * script.SAMPLES and len(result["changes"]) == 1


@pytest.mark.parametrize(("kind", "hosts"), [*((kind, 1) for kind in KINDS), ("fsdp", 2)])
def test_deaths_everywhere_change_no_bit(cluster, device, kind, hosts):
    deaths = [
        ("forward", 0, 1),
        ("forward", 2, 0),
        ("backward", 4, 3),
        ("optimizer", 6, 0),
        ("clipping", 9, 2),
        ("between", 11, 1),
        ("evaluation", 16, 0),
        ("forward", 18, 0),
        ("recovery", 18, 1 if kind == "hsdp" or hosts == 2 else 2),  # That rank does not hold the copy of rank 0.
        ("between", 20, 3),
        ("optimizer", 23, 1),
        ("end", 24, 2),
        *[("copy", 14, 0)] * (kind == "fsdp"),
    ]
    options = {"steps": 24, "is_noisy": True, "has_loader": True}
    expected, *_ = cluster.run(Script(cluster.once, kind, device, **options), 4)
    results = cluster.run(Script(cluster.once, kind, device, events=deaths, **options), 4, hosts=hosts)
    assert cluster.statuses.count(-signal.SIGKILL) == len(deaths)
    assert_same(results, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_job_survives_the_loss_of_either_host(cluster, device, kind):
    expected, *_ = cluster.run(Script(cluster.once, kind, device), 4)
    cluster.start(
        Script(cluster.once, kind, device, events={("backward", 3, 0): pause, ("between", 9, 3): pause}), 4, hosts=2
    )
    for event, host in (("backward", 3, 0), (0, 1)), (("between", 9, 3), (2, 3)):
        cluster.wait_until(lambda event=event: cluster.has_happened(event))
        cluster.signal(signal.SIGKILL, host)
    assert_same(cluster.results(), expected)


def test_survivors_see_each_step_once_and_keep_their_processes(cluster, device):
    results = cluster.run(Script(cluster.once, "fsdp", device, events=[("between", 6, 0)]), 4)
    replacement, *survivors = sorted(results, key=lambda each: -each["first"])
    assert replacement["first"] == 5
    for each in survivors:
        first, second = each["changes"]
        assert list(each["history"]) == list(range(1, 13))
        assert second.left == first.members[:1] and second.members == second.joined + first.members[1:]


def test_random_kills(cluster, device):
    """KILLS, SEED, KIND and HOSTS choose another run. If a kill takes a shard's last copy, the checkpoint serves."""
    kills, seed = int(os.environ.get("KILLS", 8)), int(os.environ.get("SEED", 1))
    chance, kind, hosts = random.Random(seed), os.environ.get("KIND", "fsdp"), int(os.environ.get("HOSTS", 1))
    targets = sorted(chance.sample(range(1, 4 * kills), kills))
    events = {("between", step, rank): tuple for step in targets for rank in range(4)}
    options = {"steps": 4 * kills + 40, "is_noisy": True}
    expected, *_ = cluster.run(Script(cluster.once, kind, device, **options), 4)
    checkpoints = {"checkpoint_dir": cluster.directory / "checkpoints", "checkpoint_every": 1, "keep_checkpoints": 1}
    cluster.start(Script(cluster.once, kind, device, events=events, options=checkpoints, **options), 4, hosts=hosts)
    for step in targets:
        cluster.wait_until(lambda step=step: any(cluster.has_happened(("between", step, rank)) for rank in range(4)))
        time.sleep(chance.uniform(0, 0.1))  # It chooses the moment within a step, or within an earlier kill's recovery.
        cluster.signal(signal.SIGKILL, [chance.randrange(4)])
        cluster.wait_until(lambda step=step: cluster.statuses.count(-signal.SIGKILL) > targets.index(step))
    assert_same(cluster.results(), expected)
    assert cluster.statuses.count(-signal.SIGKILL) == kills, f"seed {seed}"


def lose_a_shard_and_its_copy(cluster, device, **options):
    cluster.start(Script(cluster.once, "fsdp", device, events={("forward", 7, 1): pause}, options=options), 4)
    cluster.wait_until(lambda: cluster.has_happened(("forward", 7, 1)))
    if options:
        cluster.wait_until((options["checkpoint_dir"] / "step-5").exists)
    cluster.signal(signal.SIGKILL, [1, 2])


def test_a_lost_shard_comes_from_the_checkpoint(cluster, device, tmp_path):
    expected, *_ = cluster.run(Script(cluster.once, "fsdp", device), 4)
    lose_a_shard_and_its_copy(cluster, device, checkpoint_dir=tmp_path / "checkpoints", checkpoint_every=5)
    assert_same(cluster.results(), expected)
    assert "ranks [1] is lost, so the job goes back to its checkpoint of step 5" in cluster.log()


def test_a_lost_shard_with_no_checkpoint_is_an_error(cluster, device):
    lose_a_shard_and_its_copy(cluster, device)
    cluster.wait()
    assert not list(cluster.output.glob("result*"))
    assert ["the state of ranks [1] is lost" in each for each in cluster.errors()] == [True] * 4


def test_a_spare_waits_and_takes_any_rank(cluster, device):
    expected, *_ = cluster.run(Script(cluster.once, "fsdp", device), 4)
    cluster.start(Script(cluster.once, "fsdp", device, events={("forward", 1, 2): pause}), 4, respawn=False)
    cluster.wait_until(lambda: cluster.has_happened(("forward", 1, 2)))
    cluster.spawn(0)
    cluster.spawn(0)
    cluster.signal(signal.SIGKILL, [2])
    assert_same(cluster.results(), expected)
    assert sorted(cluster.statuses) == [-signal.SIGKILL, 0, 0, 0, 0, 0]


def founder(cluster, device, in_set_up=object, **options):
    """Returns a DDP worker. The first rank 1 calls in_set_up once rank 0 has wrapped its model."""

    def worker(slot):
        model = script.wrapped(script.new_model(device), "ddp", device)
        if slot == 0:
            cluster.once("wrapped")
        elif slot == 1 and cluster.once("set-up"):
            cluster.wait_until_happened("wrapped")
            in_set_up()
        x = script.samples()[0].to(device)
        with Trainer(model, torch.optim.SGD(model.parameters()), Sampler(8, 4), **options) as trainer:
            trainer.step(lambda batch: model(x[batch]).mean())
            return trainer.steps

    return worker


def test_a_founder_that_dies_before_its_trainer_is_reported_at_once(cluster, device, store):
    (error,) = cluster.fail(founder(cluster, device, script.die), 2, respawn=False, TUTTI_RENDEZVOUS="", **store)
    assert error.startswith("PeerError") and "rank 1" in error


def test_a_founder_that_is_too_slow_is_named_with_the_limit(cluster, device, store):
    error = cluster.first_error(founder(cluster, device, pause, replacement_timeout=1), 2, TUTTI_RENDEZVOUS="", **store)
    assert "within replacement_timeout" in error and "waiting for rank 1" in error


def test_founders_from_a_store_may_enter_a_directory_one_by_one(cluster, device, store):
    assert cluster.run(founder(cluster, device), 2, **store) == [1, 1]


def test_a_founder_that_is_evicted_before_its_trainer_joins_again(cluster, device):
    worker = founder(cluster, device, lambda: os.kill(os.getpid(), signal.SIGSTOP))
    cluster.start(worker, 3, TUTTI_SILENCE_LIMIT="4s")
    cluster.wait_until(lambda: "for a replacement of ranks [1]" in cluster.log())
    cluster.signal(signal.SIGCONT)
    assert cluster.results() == [1, 1, 1]


def test_a_job_starts_afresh_if_a_founder_is_replaced_before_its_trainer(cluster, device):
    cluster.start(founder(cluster, device, script.die), 2)
    cluster.wait_until(lambda: 1 in cluster.statuses)
    cluster.spawn(0)
    cluster.wait()
    (error,) = cluster.errors()
    assert "ranks [1] were lost before training began" in error
    assert sorted(cluster.statuses) == [-signal.SIGKILL, 0, 0, 1]


@pytest.mark.parametrize("kind", ["fsdp", "ddp"])
def test_the_launchers(cluster, device, tmp_path, kind):
    """Founders meet through PyTorch's store there. Only tutti run replaces ranks."""
    (expected,) = cluster.run(lambda _: script.reference(device, 12), 1)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
    tutti_run = ["tutti", "run", "-n", "2", "--elastic", "--respawn", "--", sys.executable]
    for launcher, deaths in (tutti_run, ["die"]), *[(torchrun, [])] * (kind == "fsdp"):
        (directory := tmp_path / str(len(deaths))).mkdir()
        subprocess.run(
            [*launcher, script.__file__, directory, kind, device, *deaths],
            env=script.environment(),
            check=True,
            timeout=240,
        )
        assert len(list(directory.glob("(*"))) == 2 * len(deaths)
        torch.testing.assert_close([torch.load(each) for each in directory.glob("weights*")], [expected] * 2)
