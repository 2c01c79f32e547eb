"""What any trainer needs of a layout. Each trainer's own rules are in `meshplan.trainers`."""

from __future__ import annotations

from math import gcd
from typing import TYPE_CHECKING

from meshplan.spec.base import divisors, nearest_options
from meshplan.spec.stages import FIXED_VPP, chunk_layers

if TYPE_CHECKING:
    from meshplan.spec.job import Job


def check_layout(job: Job) -> None:
    """Raise ValueError, naming the degrees that would work, unless the layout can exist."""
    _check_degrees(job)
    _check_experts(job)
    _check_batch(job)
    _check_pipeline(job)


def _check_degrees(job: Job) -> None:
    layout, chips, heads = job.layout, job.cluster.chips, job.model.heads
    if heads % layout.tp:
        working = nearest_options(divisors(gcd(heads, chips)), layout.tp)
        raise ValueError(
            f"layout.tp is {layout.tp}, which does not divide the model's {heads} heads. "
            f"On {chips} chips use one of {working}."
        )
    replica = layout.tp * layout.cp * layout.pp
    if layout.dp * replica != chips:
        fix = f"Use dp {chips // replica}." if chips % replica == 0 else f"Make tp × cp × pp divide {chips}."
        raise ValueError(
            f"layout: dp {layout.dp} × tp {layout.tp} × cp {layout.cp} × pp {layout.pp} is "
            f"{layout.dp * replica} chips, but cluster.chips is {chips}. {fix}"
        )
    if layout.dp % layout.shard:
        raise ValueError(
            f"layout.shard is {layout.shard}, which does not divide dp {layout.dp}. "
            f"Use one of {nearest_options(divisors(layout.dp), layout.shard)}."
        )
    if job.workload.seq_len % layout.cp:
        raise ValueError(
            f"layout.cp is {layout.cp}, which does not divide seq_len {job.workload.seq_len}. "
            f"Use one of {nearest_options(divisors(gcd(job.workload.seq_len, chips)), layout.cp)}."
        )


def _check_experts(job: Job) -> None:
    layout, moe = job.layout, job.model.moe
    if moe is None:
        if layout.ep > 1 or layout.etp > 1:
            raise ValueError(
                f"layout.ep is {layout.ep} and layout.etp is {layout.etp}, but the model has no experts. "
                "Leave both out."
            )
        return
    stage = layout.dp * layout.tp * layout.cp
    if stage % layout.etp:
        raise ValueError(
            f"layout.etp is {layout.etp}, which does not divide the {stage} chips of a stage. "
            f"Use one of {nearest_options(divisors(stage), layout.etp)}."
        )
    common = gcd(moe.experts, stage // layout.etp)
    if common % layout.ep:
        raise ValueError(
            f"layout.ep is {layout.ep}, but it must divide both the {moe.experts} experts and "
            f"dp × tp × cp / etp = {stage // layout.etp}. "
            f"Use one of {nearest_options(divisors(common), layout.ep)}."
        )


def _check_batch(job: Job) -> None:
    layout, batch = job.layout, job.workload.global_batch
    if batch % layout.dp:
        above = (batch // layout.dp + 1) * layout.dp
        raise ValueError(
            f"workload.global_batch is {batch}, which dp {layout.dp} does not divide. "
            f"Use a batch of {above}, or lower dp by raising tp, cp or pp."
        )
    if batch // layout.dp % layout.micro_batch:
        raise ValueError(
            f"layout.micro_batch is {layout.micro_batch}, which does not divide the {batch // layout.dp} "
            f"sequences of each data-parallel rank. "
            f"Use one of {nearest_options(divisors(batch // layout.dp), layout.micro_batch)}."
        )


def _check_pipeline(job: Job) -> None:
    layout, layers = job.layout, job.model.layers
    less = layout.first_stage_less, layout.last_stage_less
    if layout.pp == 1:
        if layout.vpp > 1 or any(less):
            raise ValueError("layout.vpp and uneven stages need a pipeline. Raise pp, or leave them out.")
        return
    needed = FIXED_VPP.get(layout.schedule, layout.vpp)
    if layout.vpp != needed:
        raise ValueError(
            f"layout.vpp is {layout.vpp}, but the {layout.schedule} schedule has {needed} per rank. "
            f"Use vpp {needed}, or the interleaved schedule."
        )
    chunks = layout.pp * layout.vpp
    if chunks > 2 * layers + 2:
        raise ValueError(
            f"layout: pp {layout.pp} × vpp {layout.vpp} is {chunks} chunks for {layers} layers. "
            f"Keep the product at or below {layers}."
        )
    if any(less) and min(chunk_layers(layers, chunks, *less)) < 0:
        raise ValueError(
            f"layout.first_stage_less is {less[0]} and last_stage_less is {less[1]}, more than those of the "
            f"{chunks} chunks hold. Lower them, or lower pp × vpp."
        )
