"""Corrections to the memory of Hugging Face models, for what DDP, DeepSpeed and FSDP add or free early."""

from collections.abc import Iterator

import numpy as np

from meshplan.cost.arrays import Column, any_job
from meshplan.cost.eager_modules import head_gradient_bytes, runs_in_fp32
from meshplan.cost.operations import (
    BACKWARD,
    BOTTOM_LAYER,
    EARLY,
    EMBEDDING,
    HEAD,
    LOSS,
    TOP_LAYER,
    UPDATE,
    Buffer,
)
from meshplan.cost.optimizers import moment_bytes
from meshplan.cost.rank import Rank
from meshplan.cost.sharding import regathers
from meshplan.cost.sharding_memory import COPIES
from meshplan.spec.columns import FULL

# DeepSpeed's default sizes, in elements, from deepspeed/runtime/zero/config.py.
_BUCKET, _LIVE_PARAMETERS, _SUB_GROUP = 5e8, 1e9, 1e9
_EMBEDDING_GRADIENT, _BUCKETS = "the embedding's gradient", "communication buckets"


def _unsharded(rank: Rank, applies: Column) -> Iterator[Buffer]:
    jobs, fp32 = rank.jobs, runs_in_fp32(rank.jobs)
    yield Buffer(_BUCKETS, (applies & (jobs.layout.dp > 1)) * rank.whole("gradients"))  # DDP's
    # The Trainer has bitsandbytes keep the embedding's moments in fp32.
    widened = applies & jobs.recipe.has("optimizer_state", "8bit") & jobs.recipe.has("optimizer", "adamw")
    extra = (8.0 - moment_bytes(jobs, in_layers=False)) * rank.embedding("updated")
    yield Buffer("optimizer state", widened * extra, kind="optimizer")
    # A tied head's gradient waits for the embedding's, and their sum is a third tensor.
    embedding = applies * rank.embedding("gradients")
    tied = jobs.model.tied
    yield Buffer(_EMBEDDING_GRADIENT, tied * embedding, (TOP_LAYER, BOTTOM_LAYER))
    yield Buffer(
        _EMBEDDING_GRADIENT,
        tied * embedding + (1 + tied) * (embedding - applies * rank.embedding("fresh")),
        (EMBEDDING,),
    )
    if any_job(dropped := applies & fp32 & (jobs.layout.recompute == FULL)):
        # Autocast's copies of the weights go when the forward pass ends, unless autograd has saved them.
        copies = dropped * rank.whole("copies")
        yield Buffer(
            COPIES, -np.minimum(copies, head_gradient_bytes(jobs) + rank.footprint.logit_bytes), (LOSS,)
        )
        yield Buffer(COPIES, -copies, BACKWARD[1:])
    # The embedding is only looked up, so autocast makes no copy of it.
    yield Buffer(
        COPIES, -1.0 * (applies & fp32 & np.logical_not(jobs.model.tied)) * rank.embedding("copies"), EARLY
    )


def _under_deepspeed(rank: Rank, applies: Column) -> Iterator[Buffer]:
    jobs, zero, size = rank.jobs, rank.jobs.layout.zero, rank.jobs.machine.element_bytes
    bucket = applies * _BUCKET * jobs.recipe.pick("gradients", {"fp32": 4.0, "bf16": size})
    # ZeRO-3 always holds one bucket. ZeRO-1 and ZeRO-2 alternate between two, during the backward pass.
    yield Buffer(_BUCKETS, bucket * (zero == 3))
    yield Buffer(
        _BUCKETS, 2 * bucket * ((zero == 1) | (zero == 2)), (HEAD, TOP_LAYER, BOTTOM_LAYER, EMBEDDING)
    )
    # Weights that the backward pass will soon need again stay gathered.
    live = np.minimum(rank.whole("gathered"), _LIVE_PARAMETERS * size) - rank.embedding("gathered")
    yield Buffer(COPIES, (applies & (zero == 3)) * np.maximum(live, 0.0), (LOSS, HEAD))
    # ZeRO-3 updates one sub-group of parameters at a time, so only that one has temporaries.
    updated = np.maximum(rank.whole("updated"), 1.0)
    later = np.maximum(1 - _SUB_GROUP / updated, 0.0) * rank.whole("update_workspace")
    yield Buffer("the optimizer's temporaries", -later * (applies & (zero == 3)), (UPDATE,))


def _prefetched(rank: Rank) -> Buffer:
    """A chunked loss peaks inside the head's backward pass, when FSDP is already gathering the last layer."""
    recipe = rank.jobs.recipe
    early = recipe.has("sharded_by", "fsdp") & recipe.has("loss", "chunked") & regathers(rank.jobs)
    return Buffer(COPIES, (early & rank.jobs.runtime.eager_modules) * rank.layer("gathered"), (LOSS,))


def _under_fsdp1(rank: Rank, applies: Column) -> Iterator[Buffer]:
    """To learn when a frozen layer is done, a hook holds its input and that input's gradient."""
    inputs = 2 * rank.stage.layers * rank.footprint.boundary_bytes
    yield Buffer("frozen layers' inputs", applies * inputs, (BOTTOM_LAYER,), "activations")


def eager_state_buffers(rank: Rank) -> Iterator[Buffer]:
    eager, recipe = rank.jobs.runtime.eager_modules, rank.jobs.recipe
    if not any_job(eager):
        return
    if any_job(unsharded := eager & ~recipe.has("sharded_by", "fsdp", "deepspeed")):
        yield from _unsharded(rank, unsharded)
    yield _prefetched(rank)
    if any_job(hooked := rank.jobs.runtime.holds_frozen_inputs & ~rank.jobs.trains_weights):
        yield from _under_fsdp1(rank, hooked)
    if any_job(deepspeed := eager & recipe.has("sharded_by", "deepspeed")):
        yield from _under_deepspeed(rank, deepspeed)
