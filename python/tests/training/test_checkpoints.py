"""Checkpoints that a Trainer writes, and jobs that resume from them."""

import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
import script
import torch
import torch.distributed.checkpoint as dcp
from script import Script
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from tutti.elastic import JobOver
from tutti.torch import Sampler, Trainer
from tutti.torch._training import dcp as writing


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "check points [1]"


def names(directory):
    return sorted(os.listdir(directory))


def assert_resumes(cluster, device, directory, kind, size, first):
    (expected,) = cluster.run(lambda _: script.reference(device, 12), 1)
    options = {"checkpoint_dir": directory} | ({"min_size": size} if kind == "plain" else {})
    results = cluster.run(Script(cluster.once, kind, device, options=options), size)
    assert [each["first"] for each in results] == [first] * size
    torch.testing.assert_close([each["weights"] for each in results], [expected] * size)


@pytest.mark.parametrize("before, after", [("fsdp", "fsdp"), ("plain", "plain"), ("ddp", "fsdp"), ("fsdp", "ddp")])
def test_two_workers_are_killed_and_three_resume(cluster, device, directory, before, after):
    options = {"checkpoint_dir": directory, "checkpoint_every": 5} | ({"min_size": 2} if before == "plain" else {})
    cluster.start(
        Script(cluster.once, before, device, events={("forward", 7, 0): script.pause}, options=options),
        2,
        respawn=False,
    )
    cluster.wait_until((directory / "step-5").exists)
    cluster.signal(signal.SIGKILL)
    cluster.wait()
    assert_resumes(cluster, device, directory, after, 3, first=5)
    assert names(directory) == ["step-12", "step-5"]


def test_pytorch_reads_a_checkpoint(cluster, device, directory, tmp_path):
    def read(_):
        model = script.new_model("cpu")
        optimizer, _ = script.new_optimizer(model)
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=directory / "step-12", no_dist=True)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        assert optimizer.state[model[0].weight]["step"] == 12 and optimizer.param_groups[0]["lr"] < 0.005
        dcp_to_torch_save(directory / "step-12", tmp_path / "whole")
        return script.weights_of(model), torch.load(tmp_path / "whole")["model"]

    options = {"checkpoint_dir": str(directory), "checkpoint_every": 2, "keep_checkpoints": 2}
    trained, *_ = cluster.run(Script(cluster.once, "hsdp", device, options=options), 4)
    assert names(directory) == ["step-10", "step-12"]
    assert json.loads((directory / "step-12" / "tutti.json").read_text()) == {"version": 1, "step": 12}
    torch.testing.assert_close(cluster.run(read, 1)[0], [trained["weights"]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("death, first", [(("backward", 6, 1), 6), (("between", 6, 0), 5), (("evaluation", 8, 2), 7)])
def test_survivors_write_a_checkpoint_if_no_replacement_comes(cluster, device, directory, death, first):
    def die_once_mirrored():
        if death[0] != "between":
            worker.trainer._job._kept.finish_mirroring()
        script.die()

    options = {"checkpoint_dir": directory, "replacement_timeout": 1}
    worker = Script(cluster.once, "fsdp", device, events={death: die_once_mirrored}, options=options)
    errors = cluster.fail(worker, 4, respawn=False)
    assert len(errors) == 3 and all(
        "have not been replaced within 1 s, and the newest checkpoint has" in each for each in errors
    )
    assert_resumes(cluster, device, directory, "fsdp", 3, first)


@pytest.mark.parametrize("kind, stopped", [("fsdp", None), ("plain", None), ("ddp", [1])])
def test_sigterm_makes_the_job_write_a_checkpoint(cluster, device, directory, kind, stopped):
    def wait_for_the_signal():
        cluster.wait_until_happened("signal")

    options = {"checkpoint_dir": directory} | ({"min_size": 3} if kind == "plain" else {"replacement_timeout": 1})
    worker = Script(
        cluster.once, kind, device, events={("forward", 6, 0): wait_for_the_signal}, has_loader=True, options=options
    )
    cluster.start(worker, 3)
    cluster.wait_until(lambda: cluster.has_happened(("forward", 6, 0)))
    cluster.signal(signal.SIGTERM, stopped, with_children=True)
    cluster.once("signal")
    cluster.wait()
    assert sorted(cluster.statuses) == ([1, 1, 143] if stopped else [143] * 3), cluster.log()
    assert names(directory) == ["step-7"]
    assert_resumes(cluster, device, directory, kind, 2, first=7)


def test_a_kill_in_mid_write_leaves_the_last_checkpoint_whole(cluster, device, directory):
    def worker(_):
        write_metadata = writing.write_metadata
        writing.write_metadata = lambda path, shards: (
            write_metadata(path, shards),
            "step-10" in path.name and die_all(),
        )
        Script(cluster.once, "fsdp", device, options={"checkpoint_dir": directory, "checkpoint_every": 5})()

    def die_all():
        cluster.once("in mid-write")
        script.pause()

    cluster.start(worker, 2, respawn=False)
    cluster.wait_until(lambda: cluster.has_happened("in mid-write"))
    cluster.signal(signal.SIGKILL)
    cluster.wait()
    assert [name[:8] for name in names(directory)] == [".step-10", "step-5"]
    assert_resumes(cluster, device, directory, "fsdp", 2, first=5)
    assert names(directory) == ["step-12", "step-5"]


def test_a_full_disk_leaves_the_last_checkpoint_whole(cluster, device, directory):
    """A limit on the size of files fails a write half-way, as a full disk does, and needs no root."""

    def fill_the_disk():
        while not (directory / "step-5").exists():
            os.sched_yield()
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    options = {"checkpoint_dir": directory, "checkpoint_every": 5}
    errors = cluster.fail(
        Script(cluster.once, "fsdp", device, events={("between", 7, 1): fill_the_disk}, options=options), 2
    )
    assert len(errors) == 2 and all("cannot write the last checkpoint" in each for each in errors)
    assert "cannot write the checkpoint" in cluster.log() and "File too large" in cluster.log()
    assert_resumes(cluster, device, directory, "fsdp", 2, first=5)


def test_a_checkpoint_that_does_not_fit_is_an_error(cluster, device, directory):
    def fails(words, **changes):
        def worker(_):
            vars(script).update(changes)
            Script(cluster.once, "plain", device, options={"checkpoint_dir": directory})()

        (error,) = cluster.fail(worker, 1)
        assert f"cannot resume from {directory}/step-12" in error and words in error

    cluster.run(Script(cluster.once, "plain", device, options={"checkpoint_dir": directory}), 1)
    fails("'batch_size': 23", BATCH=23)
    fails(
        "it has model.0.weight with the shape (33, 7)",
        new_model=lambda *_: torch.nn.Sequential(*[torch.nn.Linear(7, 3)] * 2).to(device),
    )
    os.truncate(directory / "step-12" / "__0_0.distcp", 1000)
    fails("move it away")
    (directory / "step-12" / "tutti.json").write_text('{"version": 2}')
    fails("it has version 2")


def test_a_checkpoint_of_version_1_resumes(cluster, device, directory):
    """Two ranks of FSDP2 wrote it. It stays as it is, since every release must read it."""
    shutil.copytree(Path(__file__).with_name("version-1"), directory)
    assert_resumes(cluster, device, directory, "fsdp", 3, first=5)


def test_a_plain_job_that_has_closed_with_a_checkpoint_is_over(cluster, device, directory):
    def worker(_):
        Script(cluster.once, "plain", device, options={"checkpoint_dir": directory})()
        with pytest.raises(JobOver):
            Script(cluster.once, "plain", device, options={"checkpoint_dir": directory})()

    cluster.run(worker, 1)
    assert names(directory) == ["step-12"]


def test_an_exception_between_steps_writes_no_checkpoint(cluster, device, directory):
    """The scheduler has not had its step then."""
    events = {("between", 3, 0): lambda: sys.exit(3)}
    cluster.start(Script(cluster.once, "ddp", device, events=events, options={"checkpoint_dir": directory}), 1)
    cluster.wait()
    assert cluster.statuses == [3] and names(directory) == []


def test_replicas_that_differ_at_the_end_get_no_checkpoint(cluster, device, directory):
    def worker(slot):
        model = script.new_model(device)
        x, optimizer = script.samples()[0].to(device), torch.optim.SGD(model.parameters())
        with Trainer(model, optimizer, Sampler(100, 4), checkpoint_dir=directory, min_size=2) as trainer:
            for _ in range(3):
                trainer.step(lambda batch: model(x[batch]).mean())
            model[0].bias.data += slot

    assert ["the workers differ in model.0.bias" in each for each in cluster.fail(worker, 2)] == [True] * 2
    assert names(directory) == []
