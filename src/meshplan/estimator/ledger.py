"""What one chip does in a step, counted exactly, for comparison with a rehearsal."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import groupby, islice

import numpy as np

from meshplan.catalog.constants import fitted_values
from meshplan.cost.anatomy import Matmul
from meshplan.cost.footprint import Footprint, footprint
from meshplan.cost.layer import head_matmul
from meshplan.cost.memory import Peak, peak_of, storage_of
from meshplan.cost.operators import local_shape
from meshplan.cost.recompute import redone
from meshplan.cost.schedules import rank_order
from meshplan.cost.sharding import GATHERED_CHUNKS, groups_of, reduces_every_microbatch, regathers
from meshplan.cost.stages import Stage, stage_of
from meshplan.cost.table import Jobs
from meshplan.cost.traffic import cp_bytes, dispatch_bytes, pooled_bytes, stream_bytes
from meshplan.cost.tree import Column
from meshplan.errors import InputError
from meshplan.spec.job import Job
from meshplan.spec.stages import chunk_layers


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


def _tensor_traffic(job: Job, jobs: Jobs, stage: Stage) -> dict[str, Column]:
    """Each split part gathers its input and sums its output, in each direction."""
    again, stream = redone(jobs), stream_bytes(jobs)
    mixers, dense, sparse = _layer_counts(jobs, stage)
    forwards = dense + sparse * (jobs.model.sparse.split_params > 0)
    parts, repeated = mixers + forwards, again.full + again.alternate
    plain = 2 * parts + stage.embeds + stage.predicts
    sums_redone = parts - forwards * jobs.trainer.stops_recompute_early
    loss = stage.predicts * 3 * 4 * jobs.tokens  # the largest logit, the sum and the target's, in fp32
    if job.layout.sp:  # selective recomputation keeps what was scattered
        gathers, scatters = plain + repeated * parts, plain + again.full * sums_redone
        return {"all_gather": gathers * stream, "reduce_scatter": scatters * stream, "all_reduce": loss}
    # Each rank takes only its share of the tokens to the experts.
    shares = sparse * (stream * (2 + repeated * _redoes_routed_output(jobs)) + _routing_bytes(jobs))
    return {"all_reduce": (plain + repeated * sums_redone) * stream + loss, "all_gather": shares}


def _routing_bytes(jobs: Jobs) -> Column:
    return jobs.tokens * jobs.model.top_k * jobs.machine.element_bytes


def _redoes_routed_output(jobs: Jobs) -> Column:
    """Recomputation that stops early goes past the routed experts only to reach shared ones."""
    return np.logical_not(jobs.trainer.stops_recompute_early) | (jobs.model.sparse.split_params > 0)


def _activation_traffic(job: Job, jobs: Jobs, stage: Stage, boundary: Column) -> dict[str, Column]:
    """For one microbatch."""
    layout, again = job.layout, redone(jobs)
    mixers, _, sparse = _layer_counts(jobs, stage)
    repeated = again.full + again.alternate
    moved: dict[str, Column] = defaultdict(float, _tensor_traffic(job, jobs, stage) if layout.tp > 1 else {})
    if layout.cp > 1:
        moved["all_gather"] += mixers * cp_bytes(jobs) * (1 + repeated)
        moved["reduce_scatter"] += mixers * cp_bytes(jobs)
    if layout.ep > 1:
        pooled = np.where(jobs.trainer.dtensor, layout.etp, 1)
        moved["all_to_all"] += sparse * dispatch_bytes(jobs) * pooled * (4 + 2 * again.ep)
    if layout.etp > 1:
        moved["all_gather"] += sparse * pooled_bytes(jobs) * (2 + repeated)
        moved["reduce_scatter"] += sparse * pooled_bytes(jobs) * (2 + again.ep * _redoes_routed_output(jobs))
    if layout.pp > 1:
        turns = 2 * (layout.schedule in ("zbv", "dualpipe") and stage.rank.item() == layout.pp - 1)
        moved["send_recv"] += (2 * layout.vpp - stage.embeds * 1 - stage.predicts - turns) * boundary
    return moved


def _gathers_of_chunks(job: Job, stage: int) -> Counter[int]:
    """How often torch gathers each of a stage's chunks: it keeps only the next few that it will need."""
    layout = job.layout
    order = rank_order(layout.schedule, layout.pp, layout.vpp, job.microbatches, stage)
    laps = [lap for lap, _ in groupby(lap for piece in order for _, lap, _ in piece)]
    gathers: Counter[int] = Counter()
    kept: set[int] = set()
    for start in range(len(laps)):
        needed: set[int] = set()
        for lap in islice(laps, start, None):
            needed.add(lap)
            if len(needed) == GATHERED_CHUNKS:
                break
        gathers.update(needed - kept)
        kept = needed
    return gathers


def _gathered_again(job: Job, held: Footprint, stage: int) -> tuple[Column, Column]:
    """Ordinary and expert parameters that a pipeline stage gathers beyond once a step."""
    layout, ordinary, experts = job.layout, 0.0, 0.0
    chunks = layout.pp * layout.vpp
    counts = chunk_layers(job.model.layers, chunks, layout.first_stage_less, layout.last_stage_less)
    for lap, gathers in _gathers_of_chunks(job, stage).items():
        chunk = lap * layout.pp + stage
        ends = (chunk == 0) * held.input_params + (chunk == chunks - 1) * held.output_params
        ordinary = ordinary + (gathers - 1) * (counts[chunk] * held.body.params + ends)
        experts = experts + (gathers - 1) * counts[chunk] * held.body.expert_params
    return ordinary, experts


def _replicated_gradients(job: Job, jobs: Jobs, stage: Stage) -> Column:
    """Parameters that every tensor-parallel rank has, but applies to its own tokens or heads only."""
    model, counts = jobs.model, _layer_counts(jobs, stage)
    if not job.layout.sp:
        return counts[0] * (model.mixer.normed > 0) * 2 * model.mixing.qk_dim
    layers = sum(count * part.whole_params for part, count in zip(model.parts, counts, strict=True))
    return layers + stage.predicts * model.output_params


def _state_traffic(job: Job, jobs: Jobs, stage: Stage, held: Footprint, peak: Peak) -> dict[str, Column]:
    """For a whole step."""
    layout, size, each = job.layout, jobs.machine.element_bytes, jobs.microbatches
    reductions = np.where(reduces_every_microbatch(jobs), each, 1)
    moved: dict[str, Column] = defaultdict(float)
    again = 0.0, 0.0
    if layout.vpp > GATHERED_CHUNKS and jobs.trainer.dtensor:
        again = _gathered_again(job, held, stage.rank.item())
    # The head stays gathered between the passes, and so does an embedding that is tied to it.
    kept = held.output_params, 0.0
    for group, params, once, more in zip(
        groups_of(jobs), (peak.params, peak.expert_params), kept, again, strict=True
    ):
        gradient = params * jobs.trainer.reduce_bytes
        if group.shards.size > 1 and layout.zero == 0:
            moved["all_reduce"] += gradient
        elif group.shards.size > 1:
            moved["all_gather"] += np.where(regathers(jobs), each * (2 * params - once), params + more) * size
            moved["reduce_scatter"] += gradient * reductions
        if group.replicas.size > 1:
            moved["all_reduce"] += gradient / group.shards.size
    if layout.tp > 1:
        accumulated = (layout.pp > 1) | (reductions < each)
        element = np.where(accumulated, jobs.trainer.gradient_bytes, size)
        moved["all_reduce"] += _replicated_gradients(job, jobs, stage) * element * reductions
    if job.model.tied and layout.pp > 1 and not (stage.embeds & stage.predicts):
        table = held.table_params * jobs.trainer.reduce_bytes / groups_of(jobs)[0].shards.size
        moved["send_recv"] += (stage.embeds | stage.predicts) * table
    moved["all_reduce"] += 8 * (job.cluster.chips > 1)  # the loss and the gradient's norm
    return moved


def ledger(job: Job, stage: int = 0) -> Ledger:
    if not 0 <= stage < job.layout.pp:
        raise InputError(f"The stage is {stage}, but pp {job.layout.pp} has stages 0 to {job.layout.pp - 1}.")
    jobs, k = Jobs.of([job]), fitted_values()
    place, held, each = stage_of(jobs, np.array([stage])), footprint(jobs, k), jobs.microbatches
    peak = peak_of(jobs, held, storage_of(jobs, k, held, groups_of(jobs)), place)
    moved = _state_traffic(job, jobs, place, held, peak)
    for kind, size in _activation_traffic(job, jobs, place, held.boundary_bytes).items():
        moved[kind] += size * each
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
