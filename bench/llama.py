"""Times a training step of a Llama with 168 M parameters under DDP and FSDP2, in 2 processes that share one GPU.

python3 bench/llama.py LIBNCCL

One pair of processes has the back end "tutti", and another the back end "nccl" with tutti's libnccl.so.2 preloaded, so
both get the CUDA streams that a job of their own would. The pairs take turns. The table has the median turn and the
quartiles. Without communication both pairs run the same program, so that row shows the noise.

It needs transformers, and the package tutti on Python's path.
"""

import argparse
import copy
import gc
import importlib
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

PAIRS = 2
RANKS = 2
STEPS_IN_A_TURN = 4
KINDS = "FSDP2", "DDP", "no communication"

LOSS_TOLERANCE = 0.02
"""How far two contenders' losses may differ, as a share of the loss's whole fall. A GPU's sums vary from run to run."""


class Contender:
    """Trains on one batch again and again. The loss then falls fast, so wrong gradients show in it."""

    def __init__(self, model: torch.nn.Module, tokens: torch.Tensor, autocast: bool) -> None:
        self.model, self.tokens, self.autocast = model, tokens, autocast
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        self.losses: list[torch.Tensor] = []

    def train(self, steps: int) -> None:
        """Waits for the GPU only at the end, so the host runs as far ahead as it can."""
        for _ in range(steps):
            with torch.autocast(self.tokens.device.type, torch.bfloat16, enabled=self.autocast):
                loss = self.model(input_ids=self.tokens, labels=self.tokens).loss
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.losses.append(loss.detach())
        if self.tokens.is_cuda:
            torch.cuda.synchronize()


class Result(NamedTuple):
    milliseconds: list[float]
    losses: torch.Tensor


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


def new_contender(kind: str, group: Any, llama: Any, tokens: torch.Tensor) -> Contender:
    """All kinds compute in bfloat16, and keep weights and reduce gradients in float32."""
    model = copy.deepcopy(llama)
    if kind == "FSDP2":
        mesh = DeviceMesh.from_group(group, tokens.device.type)
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        for module in *model.model.layers, model:
            fully_shard(module, mesh=mesh, mp_policy=policy)
    elif kind == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    return Contender(model, tokens, autocast=kind != "FSDP2")


def race(contender: Contender, turns: int) -> list[Result]:
    """Returns the result of each pair's first rank. A turn lasts until both of the pair's GPU queues are empty."""
    milliseconds = []
    for turn in range(1 + turns):
        for pair in range(PAIRS):
            began = time.perf_counter()
            if pair == dist.get_rank() // RANKS:
                contender.train(STEPS_IN_A_TURN)
            dist.barrier()
            if pair == dist.get_rank() // RANKS and turn > 0:  # The first turn warms up.
                milliseconds.append((time.perf_counter() - began) / STEPS_IN_A_TURN * 1e3)
    results: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(results, Result(milliseconds, torch.stack(contender.losses).cpu()))
    return results[::RANKS]


def report(kind: str, ours: Result, preloaded: Result) -> None:
    def spread(values: list[float], digits: int) -> str:
        low, median, high = statistics.quantiles(values)
        return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f}) |"

    ratios = [a / b for a, b in zip(ours.milliseconds, preloaded.milliseconds, strict=True)]
    print(f"| {kind} |", spread(ours.milliseconds, 1), spread(preloaded.milliseconds, 1), spread(ratios, 3), flush=True)
    fall = float(preloaded.losses[0] - preloaded.losses[-1])
    difference = float((ours.losses - preloaded.losses).abs().max())
    if not difference < LOSS_TOLERANCE * fall:
        raise RuntimeError(f"{kind}: the loss fell by {fall:.3f}, and the back ends differ by {difference:.5f}")


def run_rank(rank: int, store: str, options: argparse.Namespace) -> None:
    device = "cpu" if options.cpu else "cuda"
    if device == "cuda":
        torch.cuda.set_device(0)
    # The default group only keeps the turns in step, and collects the results.
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=PAIRS * RANKS)
    groups = [
        dist.new_group(list(range(pair * RANKS, (pair + 1) * RANKS)), backend=backend)
        for pair, backend in enumerate(["tutti", "gloo" if options.cpu else "nccl"])
    ]
    llama = new_llama(device)
    generator = torch.Generator().manual_seed(rank % RANKS)
    tokens = torch.randint(llama.config.vocab_size, (options.batch, options.length), generator=generator).to(device)
    if rank == 0:
        parameters = sum(parameter.numel() for parameter in llama.parameters())
        print(f'| ms for a step, {parameters / 1e6:.0f} M parameters | back end "tutti" | preloaded | ratio |')
        print("| --- | ---: | ---: | ---: |")
    for kind in KINDS:
        results = race(new_contender(kind, groups[rank // RANKS], llama, tokens), options.turns)
        if rank == 0:
            report(kind, *results)
        gc.collect()  # Four processes with three models each would nearly fill the GPU.
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("libnccl", type=Path, help="tutti's libnccl.so.2")
    parser.add_argument("--turns", type=int, default=11, help=f"turns of {STEPS_IN_A_TURN} steps for each contender")
    parser.add_argument("--batch", type=int, default=16, help="sequences for each rank")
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
        mp.spawn(run_rank, (f"{directory}/store", options), PAIRS * RANKS)


if __name__ == "__main__":
    main()
