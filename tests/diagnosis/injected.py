"""Real runs of the engine on gloo, under the profiler, with a fault put in. Ranks import this module."""

import os
import random
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from meshplan.diagnosis.diagnose import diagnose
from meshplan.engine.launch import World, launch
from meshplan.engine.support import as_run
from meshplan.engine.trainer import Trainer
from meshplan.spec.job import Job

FAULTS = ("slow-rank", "data-loading", "periodic-pauses", "stage-imbalance")
LAYOUTS = ({"dp": 2}, {"dp": 4}, {"dp": 2, "pp": 2}, {"dp": 2, "tp": 2})
SEQ_LEN, BATCH, WARM_UP = 64, 8, 3


@dataclass(frozen=True)
class Trial:
    fault: str | None
    layout: tuple[tuple[str, int], ...]
    strength: float = 1.0  # the time that the fault adds, in healthy steps
    rank: int = 0
    period: int = 4
    variant: bool = False  # a slow rank idles and does not compute; only one rank's loader is slow
    steps: int = 13

    @classmethod
    def drawn(cls, fault, seed):
        draw = random.Random(f"{fault} {seed}")
        layout = {"dp": 2, "pp": 2} if fault == "stage-imbalance" else LAYOUTS[seed % len(LAYOUTS)]
        ranks, period = 2 if layout == {"dp": 2} else 4, draw.randint(3, 4)
        strength = draw.uniform(0.7, 2) * (2 if fault == "periodic-pauses" else 1)
        return cls(fault, tuple(layout.items()), strength, draw.randrange(ranks), period, draw.random() < 0.5)

    @property
    def job(self):
        layout = dict(self.layout)
        # A layer costs as much as 1,500 words of the vocabulary, and each stage has one.
        vocab = 256 * round(20 * self.strength) if self.fault == "stage-imbalance" else 64
        model = {"layers": 2, "hidden": 128, "ffn": 384, "heads": 4, "vocab": vocab}
        chips = layout["dp"] * layout.get("pp", 1) * layout.get("tp", 1)
        return Job.parse(
            {
                "model": model,
                "cluster": {"hardware": "h100", "chips": chips},
                "workload": {"seq_len": SEQ_LEN, "global_batch": BATCH, "precision": "fp32"},
                "layout": layout | {"micro_batch": BATCH // layout["dp"] // layout.get("pp", 1)},
                "stack": {"framework": "fsdp"},
            }
        )


class Batches(torch.utils.data.Dataset):
    delay_s = 0.0

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(self.delay_s)
        return torch.randint(64, (BATCH, SEQ_LEN + 1), generator=torch.Generator().manual_seed(index))


def _compute_for(seconds):
    square, end = torch.ones(256, 256), time.perf_counter() + seconds
    while time.perf_counter() < end:
        square @ square


def _run(trial, folder, device):
    job, ours = as_run(trial.job), dist.get_rank() == trial.rank
    trainer, data = Trainer(job, device), Batches()
    trainer.allocate()
    for chunk in trainer.chunks:
        chunk.initialise(0)
    batches = iter(DataLoader(data, batch_size=None))

    def step(number):
        began = time.perf_counter()
        trainer.update(number, 1e-3, trainer.backward(*trainer.our_share(next(batches)))).item()
        return time.perf_counter() - began

    step(0)
    with torch.profiler.profile():  # it slows a step, and the fault is sized against that
        added = torch.tensor(trial.strength * median(step(number) for number in range(1, 1 + WARM_UP)))
    dist.broadcast(added, 0)
    added_s = added.item()
    if trial.fault == "slow-rank" and ours:
        hinder = time.sleep if trial.variant else _compute_for
        trainer.chunks[0].register_forward_hook(lambda *_: hinder(added_s / job.microbatches))
    if trial.fault == "data-loading" and (ours or not trial.variant):
        data.delay_s = added_s
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=trial.steps, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(folder / f"rank{dist.get_rank()}.json")),
    ) as profiler:
        for number in range(trial.steps + 1):
            if trial.fault == "periodic-pauses" and ours and number % trial.period == 2:
                time.sleep(added_s)
            step(WARM_UP + 1 + number)
            profiler.step()


def _run_each(trials, device, _report):
    if hasattr(os, "sched_setaffinity"):  # on one core, whatever else the machine runs slows all ranks alike
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    for trial, folder in trials:
        _run(trial, folder, device)


def diagnosed(trials, folder: Path):
    """Trials on the same number of ranks, diagnosed from their traces alone."""
    placed = [(trial, folder / str(place)) for place, trial in enumerate(trials)]
    for _, each in placed:
        each.mkdir()
    launch(partial(_run_each, placed), World(trials[0].job.cluster.chips, "cpu"))
    return [diagnose(traces=sorted(each.iterdir())) for _, each in placed]
