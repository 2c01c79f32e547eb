"""Bytes that a part of a layer keeps for its backward pass, for one microbatch on one chip."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from meshplan.cost.anatomy import PartShape
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.traffic import cp_bytes, routed_elements
from meshplan.cost.tree import Column
from meshplan.trainers.behaviour import ALL_BUT_CHEAP, ALL_BUT_SCORES, EVERY_OTHER_MATMUL, NAIVE

SCORE_BYTES = 5  # softmax output, dropout mask and dropout output (Korthikanti et al. 2022)


@dataclass(frozen=True)
class _Tensors:
    """A part's activations, in elements."""

    part: PartShape
    is_mixer: bool
    split: Column  # for each unit of a width that tensor parallelism splits
    stream: Column  # the chip's share of the residual stream
    whole: Column  # the stream, gathered
    normed: Column  # the input of the first matmuls
    projected: Column  # their outputs
    activated: Column  # the input of the last matmul
    dispatched: Column  # the input of the experts

    @classmethod
    def of(cls, jobs: Jobs, part: PartShape) -> Self:
        split = jobs.tokens / jobs.layout.tp
        stream, whole = jobs.stream_tokens * jobs.model.hidden, jobs.tokens * jobs.model.hidden
        return cls(
            part=part,
            is_mixer=part is jobs.model.mixer,
            split=split,
            stream=stream,
            whole=whole,
            normed=np.where(jobs.trainer.keeps_gathered_input & (part.split_params > 0), whole, stream),
            projected=split * (part.projected + part.routed_projected),
            activated=split * (part.activated + part.routed_activated),
            dispatched=routed_elements(jobs) * (part.routed_params > 0),
        )


def _operand_bytes(jobs: Jobs) -> Column:
    """Of an element that only a matmul needs."""
    return np.where(jobs.machine.fp8 & jobs.trainer.fp8_engine, 1.0, jobs.machine.element_bytes)


def _without_recompute(jobs: Jobs, k: Constants, t: _Tensors) -> Column:
    """All but naive attention's scores."""
    part, trainer, size, operand = t.part, jobs.trainer, jobs.machine.element_bytes, _operand_bytes(jobs)
    # Tuned stacks apply the router's weights inside the experts, and so need not keep their outputs.
    weighs_inside = trainer.tuned_experts & trainer.fuses_accumulation & (trainer.year >= 2025)
    kept = (t.stream * part.norms + 2 * jobs.stream_tokens * part.latent + t.projected) * size
    kept = kept + (t.normed + t.dispatched) * operand + t.dispatched * size * np.logical_not(weighs_inside)
    kept = kept + t.activated * (size if t.is_mixer else operand)
    # Eager mode also keeps what lies between its kernels: the gate's activation, and fp32 inside norms.
    in_norms = t.stream * part.norms * k["eager_norm_bytes"] * np.logical_not(trainer.fuses_norms)
    between = in_norms + (t.split * part.normed if t.is_mixer else t.activated) * size
    kept = kept + between * trainer.eager * jobs.model.gated
    if t.is_mixer:  # without a ring, the other ranks' keys and values stay too
        kept = kept + cp_bytes(jobs) * (1 - 1 / jobs.layout.cp) * np.logical_not(trainer.overlaps_cp)
    return kept


def _naive_scores(jobs: Jobs, t: _Tensors) -> Column:
    mixing = jobs.model.mixing
    matrix = t.split * mixing.heads * jobs.seq_len * mixing.softmax_share
    return matrix * SCORE_BYTES * (t.is_mixer & (jobs.trainer.kernel == NAIVE))


def _every_other_matmul(jobs: Jobs, t: _Tensors) -> Column:
    """Elements of their outputs, and of whatever has been exchanged."""
    model, layout, part = jobs.model, jobs.layout, t.part
    scattered = t.stream * (layout.sp & (layout.tp > 1))
    if t.is_mixer:
        keys = t.split * np.minimum(model.mixing.kv_heads * model.mixing.qk_dim, part.projected / 2)
        return t.stream + t.projected - keys + t.activated + scattered
    first = t.split * part.projected * np.where(model.gated, 0.5, 1.0)
    # Nothing needs the last matmul's output, so a compiler drops it.
    last = (t.whole * model.gated + scattered) * (part.split_params > 0) * jobs.trainer.eager
    returned = t.split * model.hidden * (layout.etp > 1) * (part.routed_params > 0)
    return first + last + 2 * t.dispatched * (layout.ep > 1) + returned


def _selectively(jobs: Jobs, t: _Tensors, plain: Column) -> Column:
    """What selective recomputation leaves of `plain`, as the trainer means it."""
    style, size, operand = jobs.trainer.selective, jobs.machine.element_bytes, _operand_bytes(jobs)
    every_matmul = t.stream + t.projected + t.stream * t.is_mixer
    outputs = np.where(style == EVERY_OTHER_MATMUL, _every_other_matmul(jobs, t), every_matmul) * size
    # Cheap to redo: norms, the experts' activation, and the expansion of latent attention.
    if t.is_mixer:
        cheap = t.projected * size * (t.part.latent > 0)
    else:
        cheap = t.split * t.part.routed_activated * operand
    kept = np.where(style == ALL_BUT_CHEAP, plain - cheap - t.normed * operand, np.minimum(outputs, plain))
    return np.where(style == ALL_BUT_SCORES, plain, kept)


def saved_bytes(jobs: Jobs, k: Constants, part: PartShape) -> tuple[Column, Column]:
    """Without recomputation, and with the selective kind."""
    tensors, measured = _Tensors.of(jobs, part), k["measured_activations"]
    plain = _without_recompute(jobs, k, tensors)
    return (plain + _naive_scores(jobs, tensors)) * measured, _selectively(jobs, tensors, plain) * measured


def deferred_bytes(jobs: Jobs, part: PartShape) -> Column:
    """Gradients of the matmuls' outputs, which stay while the weight gradients wait."""
    t = _Tensors.of(jobs, part)
    inner = t.projected + t.split * part.normed + t.dispatched
    return (inner + t.whole * (part.split_params > 0) + t.stream * part.norms) * jobs.machine.element_bytes


def backward_workspace(jobs: Jobs) -> Column:
    """The most that gradients of activations add to a layer's saved ones, when each operator runs alone."""
    model, dispatched = jobs.model, routed_elements(jobs)
    split, whole = jobs.tokens / jobs.layout.tp, jobs.tokens * model.hidden
    inner = split * np.maximum(model.dense.activated, model.sparse.activated)
    routed = np.maximum(2 * dispatched, 2 * split * model.sparse.routed_activated - dispatched)
    most = np.maximum(inner + np.maximum(inner, whole * jobs.layout.sp * (inner > 0)), routed)
    return (jobs.stream_tokens * model.hidden + most) * jobs.machine.element_bytes
