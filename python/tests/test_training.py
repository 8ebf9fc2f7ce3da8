import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset
from tutti.torch import Sampler, Trainer

EXAMPLES = Path(__file__).parents[2] / "examples" / "python"


def samples():
    x = torch.randn(100, 8, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    return x, x[:, :3].sin()


def new_model(seed, device):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 33), nn.Tanh(), nn.Linear(33, 3)).to(device, torch.float64)


def train(model, device, rank, size):
    optimizer, sampler = torch.optim.Adam(model.parameters(), lr=0.01), Sampler(100, 24)
    batches = [sampler.share(step, rank, size).tolist() for step in range(10)]
    for _ in range(2):
        for x, y in DataLoader(
            TensorDataset(*samples()), batch_sampler=batches, num_workers=2, multiprocessing_context="fork"
        ):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
    return [getattr(each, "full_tensor", each.detach)().detach() for each in model.parameters()]


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_training_matches_one_process(job, device, kind):
    def check(rank):
        if kind == "ddp":
            model = nn.parallel.DistributedDataParallel(
                new_model(rank, device), bucket_cap_mb=0.001, find_unused_parameters=True
            )
        else:
            model, mesh = new_model(0, device), dist.device_mesh.init_device_mesh(device, (3,))
            for module in model[0], model[2], model:
                fully_shard(module, mesh=mesh)
        torch.testing.assert_close(train(model, device, rank, 3), train(new_model(0, device), device, 0, 1))

    job(3, check)


def test_ddp_with_a_hook_and_uneven_inputs(job, device):
    def check(rank):
        model = nn.parallel.DistributedDataParallel(new_model(0, device).float(), find_unused_parameters=True)
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
        with model.join():
            for _ in range(1 + rank):
                model(torch.full((2, 8), float(rank), device=device)).sum().backward()
        layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6))).to(device)
        model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1e-4)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        for _ in range(10):
            model(torch.full((2, 8), float(rank), device=device)).sum().backward()
        own = torch.cat([each.grad.flatten() for each in model.parameters()])
        dist.group.WORLD.broadcast(first := own.clone(), 0).wait()
        assert first.equal(own)

    job(2, check)


def test_shares_make_up_the_same_batches_and_batches_whole_epochs():
    sampler = Sampler(10, 4, seed=3)
    for step in range(5):
        for size in range(1, 7):
            assert torch.cat([sampler.share(step, rank, size) for rank in range(size)]).equal(sampler.share(step))
    first, second = torch.cat([sampler.share(step) for step in range(5)]).view(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10)) and first != second


def elastic_worker(directory, device, deaths):
    """Dies within the steps in deaths, as the rank given for each. Steps wait for replacements."""
    model, (x, y), changes = new_model(0, device), samples(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.5)
    name = str(os.getpid())

    def loss_of(batch):
        victim, proof = deaths.get(trainer.steps), directory / f"died in {trainer.steps}"
        if victim is not None and changes[-1].members[victim] == name and not proof.exists():
            proof.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return nn.functional.mse_loss(model(x[batch].to(device)), y[batch].to(device))

    sampler = Sampler(100, 22)
    with Trainer(
        model,
        optimizer,
        sampler,
        also=[scheduler],
        min_size=4 if deaths else 1,
        name=name,
        on_change=changes.append,
        timeout=120,
    ) as trainer:
        while trainer.steps < 30:
            trainer.step(loss_of)
            scheduler.step()
    torch.save(model.state_dict(), directory / f"weights of {name}")


def run(*command):
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True, timeout=240).stdout


def test_killed_workers_change_nothing(processes, tmp_path, device, monkeypatch):
    (alone := tmp_path / "alone").mkdir()
    monkeypatch.setenv("TUTTI_SECRET", "a secret")
    processes(1, lambda _: elastic_worker(alone, device, {}))
    run("tutti", "run", "-n", "4", "--elastic", "--respawn", "--", sys.executable, __file__, tmp_path, device)
    first, *others = [torch.load(path, "cpu") for path in tmp_path.glob("weights*")]
    assert len(others) == len(list(tmp_path.glob("died*"))) == 3
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)
    torch.testing.assert_close(first, torch.load(next(alone.iterdir()), "cpu"))


def test_a_step_that_is_redone_counts_once_in_running_statistics(processes, device, monkeypatch, free_address):
    for name, value in {"TUTTI_SECRET": "a secret", "TUTTI_SIZE": "3", "TUTTI_RENDEZVOUS": free_address}.items():
        monkeypatch.setenv(name, value)
    states = multiprocessing.SimpleQueue()

    def check(rank):
        os.environ["TUTTI_RANK"] = str(rank)
        model, x = (
            nn.Sequential(nn.BatchNorm1d(8), new_model(rank, device)).to(device, torch.float64),
            samples()[0].to(device),
        )
        model.unused = nn.Parameter(torch.ones(1, device=device))

        def loss_of(batch):
            if rank == 2 and trainer.steps == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return model(x[batch]).square().mean()

        first, second = (
            torch.optim.AdamW([model.unused, model[0].bias]),
            torch.optim.SGD(model[1].parameters(), np.float64(0.1)),
        )
        with Trainer(model, first, Sampler(100, 12), also=[second]) as trainer:
            losses = [trainer.step(loss_of, lambda: (first.step(), second.step())) for _ in range(3)]
        assert model[0].num_batches_tracked == 3 and model.unused.item() == 1
        states.put((losses, model[0].running_mean.tolist(), model[1][0].bias.tolist()))

    processes(3, check, victim=2)
    assert states.get() == states.get()


def test_the_examples():
    assert "has [1. 2. 3.]" in run(sys.executable, EXAMPLES / "kv_transfer.py")
    assert "step 200" in run(
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        "--nproc-per-node=2",
        EXAMPLES / "ddp.py",
    )
    assert "step 200" in run("tutti", "run", "-n", "2", "--", sys.executable, EXAMPLES / "ddp.py")
    assert "step 500" in run(
        "tutti", "run", "-n", "2", "--elastic", "--", sys.executable, EXAMPLES / "elastic_training.py", "500"
    )


if __name__ == "__main__":
    elastic_worker(Path(sys.argv[1]), sys.argv[2], {5: 0, 12: 2, 20: 1})
