"""One rank of a whole cluster, on a fake process group and fake tensors, with everything metered."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, _meta_registrations
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools import fake_collectives  # noqa: F401  (lets fake tensors into collectives)
from torch.distributed.pipelining import schedules
from torch.distributed.pipelining._utils import InferenceMode
from torch.distributed.tensor._redistribute import clear_redistribute_planner_cache
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore

from meshplan.engine.meter import Meter
from meshplan.engine.support import REHEARSED, as_run, check_job
from meshplan.engine.trainer import Trainer
from meshplan.errors import InputError
from meshplan.estimator.operation_counts import OperationCounts, count_operations
from meshplan.spec.job import Job

MAX_RANKS = 2**17
MAX_LAYER_PASSES = 20_000
_FIGURES = "peak_bytes", "matmul_flops", "attention_flops"


@dataclass(frozen=True)
class Traffic:
    """All calls of one kind of collective in one group. A call's bytes are those of the whole array."""

    kind: str
    group: str
    ranks: int
    calls: int
    bytes: int


@dataclass(frozen=True)
class Tally:
    """One rank's training step."""

    peak_bytes: int
    matmul_flops: float
    attention_flops: float
    collectives: tuple[Traffic, ...]


@dataclass(frozen=True)
class Rehearsal(Tally):
    stage: int
    flops: float
    collective_bytes: dict[str, int]
    estimate: OperationCounts  # for the stack that the engine resembles

    def beside_estimate(self) -> dict[str, tuple[float, float]]:
        """Each figure as rehearsed and as estimated. Collectives go by their kind."""
        pairs = {key: (getattr(self, key), getattr(self.estimate, key)) for key in _FIGURES}
        ours, theirs = self.collective_bytes, self.estimate.collective_bytes
        return pairs | {kind: (ours.get(kind, 0), theirs.get(kind, 0)) for kind in sorted({*ours, *theirs})}


def layer_passes(job: Job) -> int:
    """About how many times a rehearsal takes a microbatch through a layer."""
    microbatches = (
        job.microbatches if job.layout.pp > 1 else min(job.microbatches, 2 + _typical_microbatch(job))
    )
    return -(-job.model.layers // job.layout.pp) * microbatches


def rehearse(job: Job, stage: int = 0, on_layer: Callable[[], None] = lambda: None) -> Rehearsal:
    tally = tally_fake_step(job, stage, on_layer)
    kinds = dict.fromkeys(each.kind for each in tally.collectives)
    moved = {kind: sum(each.bytes for each in tally.collectives if each.kind == kind) for kind in kinds}
    flops = tally.matmul_flops + tally.attention_flops
    estimate = count_operations(as_run(job), stage)
    return Rehearsal(**vars(tally), stage=stage, flops=flops, collective_bytes=moved, estimate=estimate)


def tally_fake_step(job: Job, stage: int, on_layer: Callable[[], None] = lambda: None) -> Tally:
    """The first rank of a pipeline stage. Experts get equal shares of the tokens."""
    _check(job, stage)
    chips, workload = job.cluster.chips, job.workload
    with fake_world(stage * chips // job.layout.pp, chips):
        trainer = Trainer(job, torch.device("cpu"), balanced=True)  # sharding itself needs real tensors
        for chunk in trainer.chunks:
            for layer in chunk.layers.values():
                layer.register_forward_hook(lambda *_: on_layer())
        with FakeTensorMode(allow_non_fake_inputs=True), _without_values():
            trainer.allocate()
            meter = Meter(trainer.meshes.group_axes())
            batch = torch.zeros(workload.global_batch, workload.seq_len + 1, dtype=torch.long)
            _skip_repeated_microbatches(trainer, meter)
            return tally_step(trainer, *trainer.our_share(batch), meter)


@contextmanager
def fake_world(rank: int, ranks: int) -> Iterator[None]:
    if dist.is_initialized():
        raise InputError("This process already has a process group. Rehearse in another.")
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # it holds meshes of the dead groups
        clear_redistribute_planner_cache()


def tally_step(trainer: Trainer, inputs: Tensor, targets: Tensor, meter: Meter) -> Tally:
    """Meter a training step, whether the tensors are real or fake."""
    with meter.watching([*trainer.optimizer.state().values(), inputs, targets]):
        trainer.update(0, 0.0, trainer.backward(inputs, targets))
    traffic = (Traffic(*key, meter.calls[key], meter.bytes[key]) for key in sorted(meter.calls))
    return Tally(meter.peak_bytes, meter.matmul_flops, meter.attention_flops, tuple(traffic))


def _typical_microbatch(job: Job) -> int:
    """The index of a microbatch that is like most. Below ZeRO-3 the first is not: only it gathers weights."""
    return 0 if job.layout.zero == 3 else 1


def _skip_repeated_microbatches(trainer: Trainer, meter: Meter) -> None:
    """Without a pipeline, one microbatch can stand for all those like it."""
    run, typical, indices = trainer.microbatch, _typical_microbatch(trainer.job), count()

    def microbatch(inputs: Tensor, targets: Tensor, *, last: bool) -> Tensor:
        index = next(indices)
        meter.repeats = trainer.job.microbatches - 1 - typical if index == typical and not last else 1
        return run(inputs, targets, last=last) if last or index <= typical else torch.zeros(())

    trainer.microbatch = microbatch  # type: ignore[method-assign]


def _check(job: Job, stage: int) -> None:
    check_job(job, REHEARSED)
    if not 0 <= stage < job.layout.pp:
        raise InputError(
            f"--stage is {stage}, but layout.pp is {job.layout.pp}. Use 0 to {job.layout.pp - 1}."
        )
    if job.cluster.chips > MAX_RANKS:
        raise InputError(f"cluster.chips is {job.cluster.chips}, over a rehearsal's {MAX_RANKS:,}. Lower dp.")
    if max(layer_passes(job), job.microbatches) > MAX_LAYER_PASSES:
        raise InputError(
            f"A rank has {job.microbatches:,} microbatches, but a rehearsal takes at most "
            f"{MAX_LAYER_PASSES:,} passes through a layer. Lower workload.global_batch."
        )


class _Pending(list[Any]):
    """Transfers under way. Real ones keep their tensors alive, and so must fake ones."""

    operations: list[dist.P2POp]


def without_vote() -> Any:
    """Before their first step, stages vote on whether their shapes are known. Ours always are."""

    def agree(_: Any, stages: list[Any], *__: Any) -> None:
        for stage in stages:
            stage._inference_mode = InferenceMode.STATIC

    return patch.object(schedules._PipelineSchedule, "_warmup_p2p", agree)


@contextmanager
def _without_values() -> Iterator[None]:
    """Replace the parts of torch that need a peer or a tensor's values."""
    start_transfers = schedules._batch_p2p

    def transfers(operations: list[dist.P2POp], desc: str | None = None) -> list[Any]:
        pending = _Pending(start_transfers(operations, desc))
        pending.operations = operations
        return pending

    def grouped_shape(left: Tensor, right: Tensor, *_: Any, offs: Tensor, **__: Any) -> Any:
        """Torch's own rule takes only bf16, though its kernels take fp32 too."""
        return _meta_registrations._create_grouped_mm_output_tensor(left, right, offs, None)

    with (
        patch.object(schedules, "_batch_p2p", transfers),
        without_vote(),
        patch.object(_meta_registrations, "_meta_grouped_mm_common", grouped_shape),
    ):
        yield
