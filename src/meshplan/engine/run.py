"""Training a job for some steps, on ranks of this machine or of torchrun."""

import math
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist

from meshplan.engine import checkpoint
from meshplan.engine.corpus import Tokens, batch_of, corpus_for
from meshplan.engine.launch import Report, World, launch
from meshplan.engine.machine import free_host_bytes
from meshplan.engine.probe import cluster_here
from meshplan.engine.support import TRAINED, as_run, check_job
from meshplan.engine.trainer import Trainer
from meshplan.errors import InputError, NoAnswerError
from meshplan.estimator.operation_counts import count_operations
from meshplan.formatting import GIB
from meshplan.spec.job import Job, Measured, Source

WARM_UP_SHARE = 0.1
FINAL_RATE_SHARE = 0.1
_PROCESS_BYTES = 200 * 2**20  # what a rank needs besides its tensors


@dataclass(frozen=True)
class Settings:
    steps: int
    learning_rate: float = 1e-3
    seed: int = 0
    text: Path | None = None
    checkpoint: Path | None = None
    save_every: int | None = None
    resume: Path | None = None
    force: bool = False

    def rate(self, step: int) -> float:
        """A linear warm-up, and then half a cosine."""
        warm_up = math.ceil(WARM_UP_SHARE * self.steps)
        if step < warm_up:
            return self.learning_rate * (step + 1) / warm_up
        left = (1 + math.cos(math.pi * (step + 1 - warm_up) / (self.steps - warm_up))) / 2
        return self.learning_rate * (FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * left)

    def saves_after(self, done: int) -> bool:
        return self.checkpoint is not None and (
            done == self.steps or done % (self.save_every or self.steps) == 0
        )


@dataclass(frozen=True)
class Run:
    """`job` is the job as it really ran, with its measurements, as `validate` and `calibrate` read it."""

    backend: str
    first_step: int  # steps that a checkpoint had done already
    losses: tuple[float, ...]
    step_time_s: float
    checkpoint: str | None
    job: Job


@dataclass(frozen=True)
class Prepared:
    """A run that has passed every check."""

    job: Job
    world: World
    settings: Settings
    corpus: Tokens
    start: checkpoint.Manifest
    resumed: Path | None
    notes: tuple[str, ...]


def prepare(job: Job, world: World, settings: Settings) -> Prepared:
    check_job(job, TRAINED)
    job = as_run(job)
    _check_memory(job, world)
    corpus = corpus_for(job, settings.text, settings.seed)
    start = checkpoint.Manifest(
        step=0,
        steps=settings.steps,
        learning_rate=settings.learning_rate,
        seed=settings.seed,
        data_crc32=zlib.crc32(corpus.data),
        model=job.model,
        workload=job.workload,
    )
    resumed, notes = None, []
    if settings.resume:
        resumed, saved = checkpoint.open_checkpoint(settings.resume)
        notes = checkpoint.changes(saved, start, resumed)
        start = start.model_copy(update={"step": saved.step})
    if settings.checkpoint:
        saves = filter(settings.saves_after, range(start.step + 1, settings.steps + 1))
        checkpoint.check_folder(settings.checkpoint, saves, force=settings.force)
    return Prepared(job, world, settings, corpus, start, resumed, tuple(notes))


def _check_memory(job: Job, world: World) -> None:
    """On GPUs the fullest rank must fit its own; on a CPU the ranks of this node share the host's memory."""
    peaks = [count_operations(job, stage).peak_bytes for stage in range(job.layout.pp)]
    batch = 8 * job.workload.tokens
    if world.device_type == "cuda":
        needed, free, where = max(peaks), torch.cuda.get_device_properties(0).total_memory, "on a GPU"
    else:
        needed = (sum(peaks) / len(peaks) + batch + _PROCESS_BYTES) * world.ranks / world.nodes
        free, where = free_host_bytes(), "on this machine"
    if needed > free:
        raise InputError(
            f"The job needs about {needed / GIB:,.1f} GiB {where}, which has {free / GIB:,.1f} GiB. "
            "Pass --shrink to run a small job with the same kinds of parallelism, or use `meshplan rehearse`."
        )


def train(prepared: Prepared, on_step: Callable[[tuple[int, float]], None] = lambda _: None) -> Run:
    """`on_step` gets the number of steps done, and the loss of the last."""
    try:
        return launch(partial(train_rank, prepared), prepared.world, on_step)
    finally:
        # Our own ranks have all stopped by now. Under torchrun, others may still be writing.
        if prepared.settings.checkpoint and not prepared.world.joined:
            checkpoint.discard_unfinished(prepared.settings.checkpoint)


def train_rank(prepared: Prepared, device: torch.device, report: Report) -> Run:
    job, settings = prepared.job, prepared.settings
    trainer = Trainer(job, device)
    trainer.allocate()
    if prepared.resumed:
        checkpoint.load(trainer.optimizer.state(), prepared.resumed)
    else:
        for chunk in trainer.chunks:
            chunk.initialise(settings.seed)
    losses, times, saved = [], [], None
    for step in range(prepared.start.step, settings.steps):
        share = trainer.our_share(
            torch.from_numpy(batch_of(prepared.corpus, job.workload, settings.seed, step))
        )
        began = time.perf_counter()
        losses.append(trainer.update(step, settings.rate(step), trainer.backward(*share)).item())
        times.append(time.perf_counter() - began)
        if not math.isfinite(losses[-1]):
            raise NoAnswerError(f"The loss is {losses[-1]} at step {step + 1}. Lower --learning-rate.")
        if settings.checkpoint and settings.saves_after(step + 1):
            manifest = prepared.start.model_copy(update={"step": step + 1})
            saved = str(checkpoint.save(trainer.optimizer.state(), settings.checkpoint, manifest))
        report((step + 1, losses[-1]))
    step_time = median(times[1:] or times)  # the first step also sets things up
    measured = Measured.parse({"step_time_s": step_time, **_peak_memory(device)})
    del trainer  # makes room for the probe
    source = Source(key="meshplan-run", note=f"{len(times)} steps of `meshplan run` on {prepared.world}")
    row = {"cluster": cluster_here(prepared.world, device), "measured": measured, "source": source}
    return Run(
        prepared.world.backend,
        prepared.start.step,
        tuple(losses),
        step_time,
        saved,
        job.model_copy(update=row),
    )


def _peak_memory(device: torch.device) -> dict[str, object]:
    if device.type != "cuda":
        return {}
    peak = torch.tensor(torch.cuda.max_memory_allocated(device), device=device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return {"peak_memory_gib": peak.item() / GIB, "memory_kind": "allocated"}
