"""Times a training step of a Llama with 168 M parameters under DDP and FSDP2, in 2 processes that share one GPU.

python3 bench/llama.py LIBNCCL

The contenders are the back end "tutti", the back end "nccl" with tutti's libnccl.so.2 preloaded, and a model that does
not communicate. Each has a model and a process group of its own in the same pair of processes. They take turns, and
each is reported by its median. It needs transformers, and the package tutti on Python's path.
"""

import argparse
import copy
import importlib
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

RANKS = 2
WARM_UP_STEPS = 3  # DDP rebuilds its buckets in the second.
STEPS_IN_A_TURN = 4
KINDS = "DDP", "FSDP2"

LOSS_TOLERANCE = 0.02
"""How far two contenders' losses may differ, as a share of the loss's whole fall. A GPU's sums vary from run to run."""


class Contender:
    """Trains on one batch again and again. The loss then falls fast, so wrong gradients show in it."""

    def __init__(self, model: torch.nn.Module, tokens: torch.Tensor, autocast: bool) -> None:
        self.model, self.tokens, self.autocast = model, tokens, autocast
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        self.losses: list[torch.Tensor] = []
        self.milliseconds: list[float] = []

    def train(self, steps: int) -> None:
        """Waits for the GPU and the other rank only at the end, so the host runs as far ahead as it can."""
        for _ in range(steps):
            with torch.autocast(self.tokens.device.type, torch.bfloat16, enabled=self.autocast):
                loss = self.model(input_ids=self.tokens, labels=self.tokens).loss
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.losses.append(loss.detach())
        if self.tokens.is_cuda:
            torch.cuda.synchronize()
        dist.barrier()

    def take_turn(self) -> None:
        began = time.perf_counter()
        self.train(STEPS_IN_A_TURN)
        self.milliseconds.append((time.perf_counter() - began) / STEPS_IN_A_TURN * 1e3)

    def median(self) -> float:
        return statistics.median(self.milliseconds)


def new_llama(device: str) -> Any:
    """On the CPU it is tiny."""
    # Only the ranks import transformers, which takes seconds.
    transformers = importlib.import_module("transformers")
    shrink = 16 if device == "cpu" else 1
    config = transformers.LlamaConfig(
        vocab_size=32000 // shrink,
        hidden_size=1024 // shrink,
        intermediate_size=2816 // shrink,
        num_attention_heads=16 // shrink,
        num_hidden_layers=8,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.LlamaForCausalLM(config)


def new_contender(kind: str, backend: str, llama: Any, tokens: torch.Tensor) -> Contender:
    """Both kinds compute in bfloat16, and keep weights and reduce gradients in float32."""
    model, group = copy.deepcopy(llama), dist.new_group(backend=backend)
    if kind == "DDP":
        return Contender(torch.nn.parallel.DistributedDataParallel(model, process_group=group), tokens, autocast=True)
    # Meshes of the same ranks and names count as equal in PyTorch's caches, whatever their groups are.
    mesh = DeviceMesh.from_group(group, tokens.device.type, mesh_dim_names=(backend,))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return Contender(model, tokens, autocast=False)


def print_table(alone: Contender, ours: list[Contender], preloaded: list[Contender]) -> None:
    def row(label: str, cells: list[float], digits: int) -> None:
        print(f"| {label} |", *(f"{cell:.{digits}f} |" for cell in cells), flush=True)

    parameters = sum(parameter.numel() for parameter in alone.model.parameters())
    print(f"| A step of a Llama with {parameters / 1e6:.0f} M parameters, ms |", *(f"{kind} |" for kind in KINDS))
    print("| --- |" + " ---: |" * len(KINDS))
    row("two processes that do not communicate", [alone.median() for _ in KINDS], 1)
    row("tutti preloaded as NCCL", [each.median() for each in preloaded], 1)
    row('back end "tutti"', [each.median() for each in ours], 1)
    row("tutti over preloaded", [a.median() / b.median() for a, b in zip(ours, preloaded, strict=True)], 3)


def check_losses(kind: str, ours: Contender, preloaded: Contender) -> None:
    actual, expected = torch.stack(ours.losses), torch.stack(preloaded.losses)
    fall, difference = float(expected[0] - expected[-1]), float((actual - expected).abs().max())
    report = f"{kind} on rank {dist.get_rank()}: the loss fell by {fall:.3f}, and differs by at most {difference:.5f}"
    if not difference < LOSS_TOLERANCE * fall:
        raise RuntimeError(report)
    if dist.get_rank() == 0:
        print(report, flush=True)


def run_rank(rank: int, store: str, options: argparse.Namespace) -> None:
    device = "cpu" if options.cpu else "cuda"
    if device == "cuda":
        torch.cuda.set_device(0)
    # The default group only keeps the turns in step.
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    llama = new_llama(device)
    generator = torch.Generator().manual_seed(rank)
    tokens = torch.randint(llama.config.vocab_size, (options.batch, options.length), generator=generator).to(device)

    ours = [new_contender(kind, "tutti", llama, tokens) for kind in KINDS]
    preloaded = [new_contender(kind, "gloo" if options.cpu else "nccl", llama, tokens) for kind in KINDS]
    alone = Contender(llama, tokens, autocast=True)
    contenders = [alone, *ours, *preloaded]
    for contender in contenders:
        contender.train(WARM_UP_STEPS)
    for _ in range(options.turns):
        for contender in contenders:
            contender.take_turn()

    if rank == 0:
        print_table(alone, ours, preloaded)
    # A rank that finds wrong losses ends the other, so it waits for the table.
    dist.barrier()
    for kind, one, other in zip(KINDS, ours, preloaded, strict=True):
        check_losses(kind, one, other)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("libnccl", type=Path, help="tutti's libnccl.so.2")
    parser.add_argument("--turns", type=int, default=7, help=f"turns of {STEPS_IN_A_TURN} steps for each contender")
    parser.add_argument("--batch", type=int, default=8, help="sequences for each rank")
    parser.add_argument("--length", type=int, default=1024, help="tokens in a sequence")
    parser.add_argument("--cpu", action="store_true", help="try the script on a tiny model, with Gloo in NCCL's place")
    options = parser.parse_args()
    os.environ.update(
        LD_PRELOAD=str(options.libnccl.resolve(strict=True)),
        TUTTI_IFACE="lo",
        GLOO_SOCKET_IFNAME="lo",
        OMP_NUM_THREADS="1",
        HF_HUB_OFFLINE="1",
    )
    with tempfile.TemporaryDirectory() as directory:
        mp.spawn(run_rank, (f"{directory}/store", options), RANKS)


if __name__ == "__main__":
    main()
