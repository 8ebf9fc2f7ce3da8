"""One of two ranks that train on backend "nccl" and save each step. It knows nothing of tutti."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from cuda.bindings import driver
from torch import nn
from torch.distributed.fsdp import fully_shard

WIDTH = 1024


def fill_the_gpu():
    """Goes around PyTorch's allocator, which would empty its cache when it fails."""
    for size in (1 << 30, 64 << 20, 2 << 20):
        for _ in range(1000):
            if driver.cuMemAlloc(size)[0] != driver.CUresult.CUDA_SUCCESS:
                break


def run_out_of_memory(folder: Path, rank: int, unused: dist.ProcessGroup, tensor: torch.Tensor) -> None:
    """Has rank 1 fill the GPU just before a group's first collective, for which each rank must allocate."""
    if rank == 1:
        while not (folder / "fill").exists():
            time.sleep(0.05)
        fill_the_gpu()
    dist.all_reduce(tensor, group=unused)
    (folder / "waiting").touch()


def main(folder, rank, style, steps, full_at):
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, 3 * WIDTH), nn.Tanh(), nn.Linear(3 * WIDTH, WIDTH)) for _ in range(3))
    ).cuda()
    if style == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        for part in [*model, model]:
            fully_shard(part)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    data = torch.randn(steps, 32, WIDTH, generator=torch.Generator().manual_seed(rank)).cuda()
    for step, x in enumerate(data):
        if step == full_at:
            run_out_of_memory(folder, rank, dist.new_group(device_id=x.device), x.clone())
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), x.sin()).backward()
        optimizer.step()
        # The checkpoint is small, so that it is written as soon as the step is complete.
        shards = [p.detach() if style == "ddp" else p.detach().to_local() for p in model.parameters()]
        sums = torch.stack([shard.view(torch.int32).sum(dtype=torch.int64) for shard in shards]).tolist()
        (folder / f"checkpoint {rank} {step}").write_text(repr(sums))
    dist.destroy_process_group()


main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
