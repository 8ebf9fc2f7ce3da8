"""Times elastic training from a SIGKILL to the slowest survivor's next committed step, less one undisturbed step.

Usage, under "tutti run --elastic": redo.py FILE, where the victim leaves the time of its death.
"""

import json
import os
import signal
import statistics
import sys
import time
from pathlib import Path

import torch
from torch import nn
from tutti.elastic import Change
from tutti.torch import Sampler, Trainer

FATAL_STEP = 30

killed_at, name = Path(sys.argv[1]), os.environ["TUTTI_RANK"]
x = torch.randn(1024, 512, generator=torch.Generator().manual_seed(0))
model = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 512))
changes: list[Change] = []
ends: list[float] = []


def loss_of(batch: torch.Tensor) -> torch.Tensor:
    if trainer.steps == FATAL_STEP and name == "0":
        killed_at.write_text(str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    return nn.functional.mse_loss(model(x[batch]), x[batch])


with Trainer(
    model, torch.optim.Adam(model.parameters()), Sampler(len(x), 64), name=name, on_change=changes.append
) as trainer:
    while trainer.steps < 2 * FATAL_STEP:
        trainer.step(loss_of)
        ends.append(time.monotonic())
        if trainer.steps == FATAL_STEP + 1:
            with killed_at.open("a") as file:
                file.write(f" {ends[-1]}")

if name == "1":
    killed, *committed = map(float, killed_at.read_text().split())
    step = statistics.median(b - a for a, b in zip(ends[FATAL_STEP:], ends[FATAL_STEP + 1 :], strict=False))
    wrong = int(changes[-1].left != ["0"])
    print(
        json.dumps(
            {"results": [{"bytes": 4 << 20, "microseconds": (max(committed) - killed - step) * 1e6, "wrong": wrong}]}
        )
    )
