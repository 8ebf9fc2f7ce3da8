"""A small transformer learns the bytes of tutti's own text, with exact and with quantised gradients.

By default this is a short run on the licence. LANGUAGE_MODEL=1000 trains a larger model for that many steps on the
docs, in every way, and with pytest's -s it prints the losses. SEED varies the weights and the order of the data.
"""

import math
import os
import signal
from pathlib import Path

import pytest
import script
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from tutti.torch import Sampler, Trainer

ROOT = Path(__file__).parents[3]
IS_FULL, SEED = "LANGUAGE_MODEL" in os.environ, int(os.environ.get("SEED", 0))
STEPS = int(os.environ.get("LANGUAGE_MODEL", 60))
WIDTH, CONTEXT, BATCH, WORKERS = (64, 64, 16, 4) if IS_FULL else (32, 32, 8, 2)


class Block(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(WIDTH, 4, 4 * WIDTH, dropout=0, activation="gelu", batch_first=True, norm_first=True)

    def forward(self, x):
        return super().forward(x, nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device), is_causal=True)


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes, self.places = (nn.Parameter(0.02 * torch.randn(count, WIDTH)) for count in (256, CONTEXT))

    def forward(self, tokens):
        return nn.functional.embedding(tokens, self.bytes) + self.places


def windows():
    """Returns the text as rows, of which every tenth is held out."""
    paths = sorted(ROOT.glob("docs/*.md")) if IS_FULL else [ROOT / "LICENSE"]
    text = torch.tensor(list(b"".join(each.read_bytes() for each in paths)))
    rows = text.unfold(0, CONTEXT + 1, CONTEXT)
    is_held_out = torch.arange(len(rows)) % 10 == 0
    return rows[~is_held_out], rows[is_held_out]


def train(cluster, kind, device, is_killed=False, **options):
    """Returns the loss on the held-out text, in nats a byte."""

    def worker(slot):
        torch.manual_seed(SEED)
        layers = Embedding(), Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)
        model = script.wrapped(nn.Sequential(*layers).to(device), kind, device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
        training, held_out = (each.to(device) for each in windows())

        def loss_on(rows):
            return cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())

        def loss_of(batch):
            loss = loss_on(training[batch])
            if is_killed and (slot, trainer.steps) == (1, STEPS // 2) and cluster.once("death"):
                loss.register_hook(lambda _: script.die())
            return loss

        def apply():
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        sampler, sizes = Sampler(len(training), BATCH, seed=SEED), {"min_size": WORKERS} if kind == "plain" else {}
        with Trainer(model, optimizer, sampler, also=[schedule], **options, **sizes) as trainer:
            while trainer.steps < STEPS:
                trainer.step(loss_of, apply)
                schedule.step()
            return trainer.evaluate(lambda rank, size: loss_on(held_out[rank::size]), "avg")

    losses = cluster.run(worker, WORKERS, hosts=2, TUTTI_REPRODUCIBLE="0")
    assert len(set(losses)) == 1 and cluster.statuses.count(-signal.SIGKILL) == is_killed
    return losses[0]


def rate(step):
    """The learning rate warms up over a twentieth of the steps, and then falls along a cosine."""
    return min(20 * (step + 1) / STEPS, (1 + math.cos(math.pi * step / STEPS)) / 2)


RUNS = {
    "4 bits, with a worker killed": {"quantized": 4, "is_killed": True},
    "4 bits": {"quantized": 4},
    "8 bits, with a worker killed": {"quantized": 8, "is_killed": True},
    "8 bits": {"quantized": 8},
    "8 bits without feedback": {"quantized": 8, "error_feedback": False},
    "4 bits without feedback": {"quantized": 4, "error_feedback": False},
}


@pytest.mark.parametrize("kind", ["ddp", "plain", "fsdp", "hsdp"] if IS_FULL else ["ddp"])
def test_quantized_training_ends_within_a_hundredth_of_the_exact_loss(cluster, device, kind):
    if kind == "hsdp" and not hasattr(torch.distributed.fsdp.FSDPModule, "set_custom_all_reduce"):
        pytest.skip("this PyTorch has no hook for HSDP's all-reduce")
    exact = train(cluster, kind, device)
    print(f"\n{kind}, exact: {exact:.4f}", flush=True)
    assert exact < 0.7 * math.log(256)
    for name, options in list(RUNS.items())[: None if IS_FULL else 1]:
        loss = train(cluster, kind, device, **options)
        print(f"{kind}, {name}: {loss:.4f} ({loss / exact - 1:+.2%})", flush=True)
        assert loss != exact
        assert name == "4 bits without feedback" or loss == pytest.approx(exact, rel=0.01)
