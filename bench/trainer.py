"""Times a Trainer on the Llama of llama.py under FSDP2, in 2 processes that share one GPU.

python3 bench/trainer.py [step] [recovery] [torchrun]

step      a Trainer's step against a plain loop's. Both run in the same processes, and take turns.
recovery  from a SIGKILL to the survivor's next committed step, with spares that wait in init_process_group.
torchrun  from a SIGKILL to the first step after torchrun has restarted a plain loop from its checkpoint.

It needs transformers, and the package tutti on Python's path.
"""

import argparse
import copy
import fcntl
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from llama import new_llama
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from tutti.torch import Sampler, Trainer

RANKS = 2
STEPS_IN_A_TURN = 10
MOST_STEPS = 10_000
PATIENCE = 120


class Training:
    def __init__(self, llama: Any, tokens: torch.Tensor) -> None:
        self.model, self.tokens, self.steps = llama, tokens, 0
        mesh = init_device_mesh(tokens.device.type, (RANKS,))
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        for module in *llama.model.layers, llama:
            fully_shard(module, mesh=mesh, mp_policy=policy)
        self.optimizer = torch.optim.AdamW(llama.parameters(), lr=1e-4, fused=True)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, MOST_STEPS)
        self.sampler = Sampler(len(tokens), len(tokens), shuffle=False)

    def loss_of(self, batch: torch.Tensor) -> Any:
        tokens = self.tokens[int(batch[0]) : int(batch[-1]) + 1]  # Indexing with the tensor would stall the host.
        return self.model(input_ids=tokens, labels=tokens).loss

    def plain_step(self) -> Any:
        """It never waits for the GPU, so the host runs as far ahead as it can."""
        self.optimizer.zero_grad()
        loss = self.loss_of(self.sampler.share(self.steps, dist.get_rank(), RANKS))
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.steps += 1
        return loss.detach()

    def new_trainer(self) -> Trainer:
        return Trainer(self.model, self.optimizer, self.sampler, also=[self.scheduler])

    def trainer_step(self, trainer: Trainer) -> float:
        loss = trainer.step(self.loss_of)
        self.scheduler.step()
        return loss


def time_steps(llama: Any, tokens: torch.Tensor, options: argparse.Namespace) -> None:
    dist.init_process_group("tutti")
    plain, ours = Training(copy.deepcopy(llama), tokens), Training(llama, tokens)

    def turn(step: Callable[[], Any]) -> tuple[float, float]:
        dist.barrier()
        began = time.perf_counter()
        losses = [step() for _ in range(STEPS_IN_A_TURN)]
        dist.barrier()
        return (time.perf_counter() - began) / STEPS_IN_A_TURN * 1e3, float(losses[-1])

    with ours.new_trainer() as trainer:
        turns = [(turn(plain.plain_step), turn(lambda: ours.trainer_step(trainer))) for _ in range(1 + options.turns)]
    if dist.get_rank() == 0:
        times = [(theirs, own) for (theirs, _), (own, _) in turns[1:]]  # The first turn warms up.
        print("plain FSDP2, ms for a step:", spread([theirs for theirs, _ in times]))
        print("Trainer, ms for a step:", spread([own for _, own in times]))
        print("ratio:", spread([own / theirs for theirs, own in times]))
        (_, plain_loss), (_, own_loss) = turns[1]
        print(f"loss after two turns: plain {plain_loss:.3f} on rank 0, Trainer {own_loss:.3f} on both")


def train_with_trainer(llama: Any, tokens: torch.Tensor, options: argparse.Namespace) -> None:
    with (options.directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The GPU has no room for all spares' activations at once.
        warm_up(llama, tokens[: len(tokens) // RANKS])
        torch.cuda.empty_cache()
    note(options, "ready")
    dist.init_process_group("tutti")
    training = Training(llama, tokens)
    with training.new_trainer() as trainer:
        while trainer.steps < MOST_STEPS:
            training.trainer_step(trainer)
            note(options, "steps", trainer.steps)


def warm_up(llama: Any, tokens: torch.Tensor) -> None:
    """Loads the GPU's kernels, which a spare can do while it waits."""
    model = copy.deepcopy(llama).bfloat16()
    model(input_ids=tokens, labels=tokens).loss.backward()
    torch.optim.AdamW(model.float().parameters(), fused=True).step()


def train_under_torchrun(llama: Any, tokens: torch.Tensor, options: argparse.Namespace) -> None:
    dist.init_process_group("tutti")
    training = Training(llama, tokens)
    model, optimizer, checkpoint = training.model, training.optimizer, options.directory / "checkpoint"
    state: dict[str, Any] = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if (checkpoint / ".metadata").exists():
        dcp.load(state, checkpoint_id=checkpoint)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    else:
        dcp.save(state, checkpoint_id=checkpoint)
    for step in range(1, MOST_STEPS):
        training.plain_step().item()
        note(options, "steps", step)


def note(options: argparse.Namespace, name: str, step: int = 0) -> None:
    with (options.directory / name).open("a") as file:
        file.write(f"{os.getpid()} {step} {time.monotonic()}\n")


def notes(path: Path, is_enough: Callable[[list[tuple[int, int, float]]], object]) -> list[tuple[int, int, float]]:
    """Waits until the workers' notes of a process, a step and a time are enough, and returns them."""
    for _ in range(PATIENCE * 20):
        lines = path.read_text().splitlines() if path.exists() else []
        found = [(int(process), int(step), float(at)) for process, step, at in map(str.split, lines)]
        if is_enough(found):
            return found
        time.sleep(0.05)
    raise TimeoutError(f"the workers have stopped writing {path}")


def kill_one(path: Path, chance: random.Random) -> float:
    """Kills the oldest worker at some moment of a step, so that the ranks take turns, and returns the time."""
    began = time.monotonic()
    found = notes(path, lambda found: sum(at > began for _, _, at in found) >= 8 * RANKS)
    processes = [process for process, _, _ in found]
    victim = min(processes[-2 * RANKS :], key=processes.index)
    time.sleep(chance.uniform(0, 0.1))
    os.kill(victim, signal.SIGKILL)
    return time.monotonic()


def first_step_of_a_new_process(path: Path, killed_at: float) -> float:
    """Returns when a process that had taken no step before the kill first finished one that the job had not."""
    before = [each for each in notes(path, bool) if each[2] < killed_at]
    old, latest = {process for process, _, _ in before}, max(step for _, step, _ in before)

    def new(found: list[tuple[int, int, float]]) -> list[float]:
        return [at for process, step, at in found if process not in old and (step > latest or step == 1)]

    return new(notes(path, new))[0]


def run(kind: str, options: argparse.Namespace, directory: Path) -> None:
    worker = [__file__, kind, f"--directory={directory}", f"--turns={options.turns}", *["--cpu"] * options.cpu]
    environment = dict(os.environ) | {"TUTTI_IFACE": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    if kind == "torchrun":
        launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--max-restarts=1"]
        command = [*launcher, f"--nproc-per-node={RANKS}", *worker]
        processes = [subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)]  # It reports each kill.
    else:
        environment.update(TUTTI_RENDEZVOUS=f"file://{directory}/rendezvous", WORLD_SIZE=str(RANKS))
        hosts = [{"TUTTI_HOST_ID": f"host{each}"} if options.hosts else {} for each in range(RANKS + options.kills)]
        chosen = hosts[:RANKS] if kind == "step" else hosts
        processes = [subprocess.Popen([sys.executable, *worker], env={**environment, **each}) for each in chosen]
    try:
        if kind == "step":
            if any(each.wait(PATIENCE) for each in processes):
                raise RuntimeError("a worker has failed")
            return
        if kind == "recovery":
            notes(directory / "ready", lambda found: len(found) == len(processes))
        chance, seconds = random.Random(0), []
        for _ in range(options.kills if kind == "recovery" else 1):
            killed_at = kill_one(directory / "steps", chance)
            seconds.append(first_step_of_a_new_process(directory / "steps", killed_at) - killed_at)
        print(f"{kind}, s from each kill to the next step:", *(f"{each:.2f}" for each in seconds))
    finally:
        for each in processes:
            each.terminate()
        for each in processes:
            each.wait()


def spread(values: list[float]) -> str:
    low, median, high = statistics.quantiles(values)
    return f"{median:.4g} (quartiles {low:.4g} and {high:.4g})"


WORKERS = {"step": time_steps, "recovery": train_with_trainer, "torchrun": train_under_torchrun}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", help="the default is all three")
    parser.add_argument("--turns", type=int, default=7, help=f"turns of {STEPS_IN_A_TURN} steps for each contender")
    parser.add_argument("--kills", type=int, default=3, help="how many ranks are killed, and so how many spares wait")
    parser.add_argument("--hosts", action="store_true", help="put each rank on a pretend host, joined by loopback TCP")
    parser.add_argument("--cpu", action="store_true", help="try the script on a tiny model")
    parser.add_argument("--directory", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.kinds) - set(WORKERS):
        parser.error(f"there is no benchmark {unknown.pop()}")
    if options.directory:
        device = "cpu" if options.cpu else "cuda"
        llama, shape = new_llama(device), (2 * RANKS, 32) if options.cpu else (16 * RANKS, 1024)
        tokens = torch.randint(llama.config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
        WORKERS[options.kinds[0]](llama, tokens.to(device), options)
        return
    for kind in options.kinds or WORKERS:
        with tempfile.TemporaryDirectory() as directory:
            run(kind, options, Path(directory))


if __name__ == "__main__":
    main()
