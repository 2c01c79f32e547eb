"""What one chip does in a step, counted exactly, for comparison with a rehearsal."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from meshplan.catalog.constants import fitted_values
from meshplan.cost.anatomy import Matmul
from meshplan.cost.footprint import footprint
from meshplan.cost.layer import head_matmul
from meshplan.cost.memory import peak_of, storage_of
from meshplan.cost.operators import local_shape
from meshplan.cost.recompute import redone
from meshplan.cost.sharding import groups_of, reduces_every_microbatch, regathers
from meshplan.cost.stages import Stage, stage_of
from meshplan.cost.table import Jobs
from meshplan.cost.traffic import cp_bytes, dispatch_bytes, stream_bytes
from meshplan.cost.tree import Column
from meshplan.errors import InputError
from meshplan.spec.job import Job


@dataclass(frozen=True)
class Ledger:
    """A collective's bytes are those of the whole array; for all_to_all and send_recv, those sent."""

    matmul_flops: float
    attention_flops: float
    collective_bytes: dict[str, float]
    peak_bytes: float


def _layer_counts(jobs: Jobs, stage: Stage) -> tuple[Column, Column, Column]:
    """How many mixers, dense parts and expert parts the stage has."""
    model = jobs.model
    body, rest = stage.layers - stage.leading, np.maximum(model.layers - model.leading_dense, 1)
    dense = stage.leading + body * (model.dense.per_layer * model.layers - model.leading_dense) / rest
    return stage.layers * model.mixer.per_layer, dense, body * model.sparse.per_layer * model.layers / rest


def _matmul_flops(jobs: Jobs, stage: Stage) -> Column:
    def forward(matmul: Matmul) -> Column:
        groups, rows, outputs, inputs = local_shape(jobs, matmul)
        return 2 * groups * rows * outputs * inputs * matmul.count

    total = 3 * stage.predicts * (1 + jobs.model.mtp_layers) * forward(head_matmul(jobs))
    for part, count in zip(jobs.model.parts, _layer_counts(jobs, stage), strict=True):
        total = total + count * sum(
            forward(each) * (3 + redone(jobs).matmul(part, each)) for each in part.matmuls
        )
    return total * jobs.microbatches


def _activation_traffic(job: Job, jobs: Jobs, stage: Stage, boundary: Column) -> dict[str, Column]:
    """For one microbatch."""
    layout, again = job.layout, redone(jobs)
    mixers, dense, sparse = _layer_counts(jobs, stage)
    moved: dict[str, Column] = defaultdict(float)
    if layout.tp > 1:
        parts = mixers + dense + sparse * (jobs.model.sparse.split_params > 0)
        ends, stream = 1.0 * stage.embeds + stage.predicts, stream_bytes(jobs)
        last = dense * jobs.trainer.stops_recompute_early
        scatters = 2 * parts + ends + again.full * (parts - last)
        if layout.sp:
            moved["all_gather"] += (2 * parts + ends + (again.full + again.alternate) * parts) * stream
            moved["reduce_scatter"] += scatters * stream
        else:
            moved["all_reduce"] += scatters * stream
    if layout.cp > 1:
        moved["all_gather"] += mixers * cp_bytes(jobs) * (1 + again.full + again.alternate)
        moved["reduce_scatter"] += mixers * cp_bytes(jobs)
    if layout.ep > 1:
        moved["all_to_all"] += sparse * dispatch_bytes(jobs) * (4 + 2 * again.ep)
    if layout.etp > 1:
        for kind in ("all_gather", "reduce_scatter"):
            moved[kind] += sparse * dispatch_bytes(jobs) * layout.etp * (2 + again.ep)
    if layout.pp > 1:
        turns = 2 * (layout.schedule in ("zbv", "dualpipe") and stage.rank.item() == layout.pp - 1)
        moved["send_recv"] += (2 * layout.vpp - stage.embeds * 1 - stage.predicts - turns) * boundary
    return moved


def ledger(job: Job, stage: int = 0) -> Ledger:
    if not 0 <= stage < job.layout.pp:
        raise InputError(f"The stage is {stage}, but pp {job.layout.pp} has stages 0 to {job.layout.pp - 1}.")
    jobs, k, zero = Jobs.of([job]), fitted_values(), job.layout.zero
    place, held, groups = stage_of(jobs, np.array([stage])), footprint(jobs, k), groups_of(jobs)
    peak, each = peak_of(jobs, held, storage_of(jobs, k, held, groups), place), jobs.microbatches
    moved: dict[str, Column] = defaultdict(float)
    for kind, size in _activation_traffic(
        job, jobs, place, held.sent_bytes * (1 if job.layout.sp else job.layout.tp)
    ).items():
        moved[kind] += size * each
    ends = held.input_params + held.output_params - jobs.model.tied * held.table_params
    for group, params, kept in zip(groups, (peak.params, peak.expert_params), (ends, 0.0), strict=True):
        gradient = params * jobs.trainer.reduce_bytes
        if group.shards.size > 1 and zero == 0:
            moved["all_reduce"] += gradient
        elif group.shards.size > 1:
            # The embedding and the head stay gathered between the passes.
            gathered = np.where(regathers(jobs), each * (2 * params - kept), params)
            moved["all_gather"] += gathered * jobs.machine.element_bytes
            moved["reduce_scatter"] += gradient * np.where(reduces_every_microbatch(jobs), each, 1)
        if group.replicas.size > 1:
            moved["all_reduce"] += gradient / group.shards.size
    mixing = jobs.model.mixing
    per_token = 2 * mixing.heads * (mixing.qk_dim + mixing.v_dim) * mixing.keys * mixing.softmax_share
    forward = (
        _layer_counts(jobs, place)[0] * each * jobs.tokens * (per_token + mixing.scan_flops) / job.layout.tp
    )
    return Ledger(
        matmul_flops=_matmul_flops(jobs, place).item(),
        attention_flops=(forward * (3 + redone(jobs).attention)).item(),
        collective_bytes={kind: float(np.sum(size)) for kind, size in moved.items() if np.any(size)},
        peak_bytes=peak.allocated.item(),
    )
