"""What PyTorch's pipeline schedules hold besides the activations in flight."""

from collections.abc import Iterator

import numpy as np

from meshplan.cost.arrays import Column, any_job
from meshplan.cost.operations import (
    BOTTOM_LAYER,
    EARLY,
    EMBEDDING,
    HEAD,
    LOSS,
    REDUCTION,
    TOP_LAYER,
    UPDATE,
    Buffer,
)
from meshplan.cost.rank import Rank
from meshplan.cost.sharding_memory import COPIES, GRADIENTS, REDUCING
from meshplan.spec.columns import INTERLEAVED, ZBV, ZERO_BUBBLE

ACTIVATIONS = "saved activations"
_LINKS = "pipeline send and receive buffers"
_DEFERRED = "gradients that wait for a deferred pass"


def has_few_microbatches(rank: Rank) -> Column:
    """Whether torch's pipeline has under two microbatches for each stage.

    A rank then finishes the backward passes of one chunk, and reduces its gradients, before the next chunk's.
    """
    layout = rank.jobs.layout
    return rank.jobs.runtime.fsdp2 & (layout.pp > 1) & (rank.jobs.microbatches < 2 * layout.pp)


def _last_chunk(rank: Rank) -> Column:
    """The layers in the rank's last chunk."""
    stage, vpp = rank.stage, rank.jobs.layout.vpp
    return np.where(vpp > 1, (stage.layers - stage.first_chunk) / np.maximum(vpp - 1, 1), stage.layers)


def _link_buffers(rank: Rank, torch_pipeline: Column) -> Iterator[Buffer]:
    """Torch has a receive buffer for each microbatch. With several chunks it also keeps what it sends."""
    layout, stage, message_bytes = rank.jobs.layout, rank.stage, rank.footprint.boundary_bytes
    links = 2 * layout.vpp - stage.has_embedding - stage.has_head * 1
    local_links = 2 * ((layout.schedule >= ZBV) & (stage.rank == layout.pp - 1))
    looped = layout.schedule >= INTERLEAVED
    buffers = (
        torch_pipeline * message_bytes * (links + looped * (links - local_links)) * rank.jobs.microbatches
    )
    yield Buffer(_LINKS, buffers)
    # Avoid counting twice: a chunk in flight has its input among the saved activations, and has not yet sent
    # its gradient.
    counted_twice = np.minimum(np.minimum(looped * 2 * rank.chunks * message_bytes, rank.saved), buffers)
    yield Buffer(_LINKS, -counted_twice, EARLY)
    yield Buffer(_LINKS, -counted_twice * ~has_few_microbatches(rank), (EMBEDDING,))


def _deferred(rank: Rank, torch_pipeline: Column) -> Iterator[Buffer]:
    """What zero-bubble schedules hold because they defer weight gradients.

    Until its weight gradient is computed, a chunk keeps its activations and the gradients of its matmuls'
    outputs. The weight gradient then stays beside the fp32 sum until the chunk's next backward pass.
    """
    footprint, stage, layout, microbatches = (
        rank.footprint,
        rank.stage,
        rank.jobs.layout,
        rank.jobs.microbatches,
    )
    if not any_job(splits := torch_pipeline & ((layout.schedule == ZERO_BUBBLE) | (layout.schedule == ZBV))):
        return
    deferred_chunks = (layout.schedule == ZERO_BUBBLE) * np.minimum(stage.rank, microbatches - 1)
    chunk_bytes = footprint.deferred_bytes * np.where(
        stage.has_head, np.floor(stage.layers / layout.vpp), stage.layers / layout.vpp
    )
    begun = np.where(
        has_few_microbatches(rank), _last_chunk(rank), stage.layers - stage.has_embedding * stage.first_chunk
    )
    unsummed = (begun * rank.layer("fresh") + stage.has_head * rank.embedding("fresh")) * (microbatches > 2)
    waiting = splits * (deferred_chunks * chunk_bytes + unsummed)
    yield Buffer(_DEFERRED, waiting, EARLY)
    yield Buffer(_DEFERRED, waiting * ~has_few_microbatches(rank), (EMBEDDING,))
    in_layer = footprint.working_bytes + chunk_bytes / 2 + 3 * stage.has_head * footprint.logit_bytes
    more = splits * (stage.layers > 0) * (in_layer - rank.layer_workspace)
    yield Buffer("a layer's backward pass", more, (TOP_LAYER,))
    yield Buffer("a layer's backward pass", more * has_few_microbatches(rank), (BOTTOM_LAYER,))
    yield Buffer("the head's gradient", splits * -(stage.has_head * rank.embedding("fresh")), (HEAD,))


def _few_microbatch_buffers(rank: Rank, reducing: Column) -> Iterator[Buffer]:
    """Corrections where `has_few_microbatches`: gradients not yet made, and what later chunks have freed."""
    if not any_job(few := has_few_microbatches(rank)):
        return
    footprint, stage, layout, microbatches = (
        rank.footprint,
        rank.stage,
        rank.jobs.layout,
        rank.jobs.microbatches,
    )
    saved = footprint.body.saved_bytes
    gradients = rank.whole("gradients")
    one_chunk = layout.vpp == 1
    last_layers = _last_chunk(rank)
    made = last_layers * rank.layer("gradients") + (
        stage.has_head | (one_chunk & stage.has_embedding)
    ) * rank.embedding("gradients")
    # If all forward passes come first, the first microbatch frees activations as it makes those gradients.
    made = (
        made
        - (rank.chunks >= layout.vpp * microbatches) * last_layers * saved
        + (microbatches == 1) * (reducing - rank.layer_workspace)
    )
    yield Buffer(GRADIENTS, few * (np.clip(made, 0, gradients) - gradients), EARLY, "gradients")
    # In ZBV and DualPipe, a rank's later chunk is not done when its earlier one starts going backward.
    behind = (layout.schedule >= ZBV) * np.maximum(microbatches - (layout.pp - stage.rank), 0)
    left = ((microbatches - 1) * stage.first_chunk + np.maximum(behind - 1, 0) * last_layers) * saved
    left = np.minimum(left, rank.saved)  # 1F1B has fewer in flight than that
    yield Buffer(ACTIVATIONS, few * np.maximum(left - saved, -saved), (BOTTOM_LAYER,), "activations")
    yield Buffer(
        ACTIVATIONS, few * np.maximum(left - stage.first_chunk * saved, 0), (EMBEDDING,), "activations"
    )
    later, head = stage.layers - stage.first_chunk, stage.has_head & ~one_chunk
    whole, shard = (
        later * rank.layer(what) + head * rank.embedding(what) for what in ("gradients", "weights")
    )
    embeddings = 1.0 * stage.has_embedding + stage.has_head - head
    gathered = stage.first_chunk * rank.layer("gathered") + embeddings * rank.embedding("gathered")
    for done, moments in ((behind == 0, (BOTTOM_LAYER, EMBEDDING)), (True, (REDUCTION,))):
        yield Buffer(GRADIENTS, (few & done) * np.minimum(shard - whole, 0), moments, "gradients")
        yield Buffer(COPIES, (few & done) * np.minimum(gathered - rank.whole("copies"), 0), moments)


def pipeline_buffers(rank: Rank) -> Iterator[Buffer]:
    jobs, stage = rank.jobs, rank.stage
    if not any_job(piped := jobs.layout.pp > 1):
        return
    # The embedding's backward pass runs while the pipeline is still full: only one microbatch of the first
    # chunk has been freed.
    others = np.maximum(rank.saved - stage.first_chunk * rank.footprint.body.saved_bytes, 0)
    yield Buffer(
        ACTIVATIONS,
        (piped & stage.has_embedding & ~has_few_microbatches(rank)) * others,
        (EMBEDDING,),
        "activations",
    )
    yield Buffer(
        "the embedding's gradient", (piped & stage.has_embedding) * rank.embedding("fresh"), (EMBEDDING,)
    )
    if not any_job(torch_pipeline := piped & jobs.runtime.fsdp2):
        return
    extra = {unit: unit("reducing") - unit("fresh") for unit in (rank.embedding, rank.layer)}
    reducing = np.maximum(
        (stage.has_embedding | stage.has_head) * extra[rank.embedding], (stage.layers > 0) * extra[rank.layer]
    )
    yield Buffer(REDUCING, torch_pipeline * reducing, (REDUCTION,))
    # The first stage reduces its embedding last, when the gradients of its later chunks are shards already.
    later = (torch_pipeline & stage.has_embedding & ~stage.has_head & ~has_few_microbatches(rank)) * (
        stage.layers - stage.first_chunk
    )
    shrunk = np.minimum(rank.layer("weights") - rank.layer("gradients"), 0)
    yield Buffer(GRADIENTS, later * shrunk, (REDUCTION,), "gradients")
    # By the optimizer's step, every gradient is a shard.
    freed = np.maximum(rank.whole("gradients") - rank.whole("weights"), 0)
    yield Buffer(GRADIENTS, torch_pipeline * -freed, (UPDATE,), "gradients")
    yield Buffer(
        "logits", (torch_pipeline & stage.has_head) * rank.footprint.logit_bytes, (LOSS, HEAD, TOP_LAYER)
    )
    yield from _link_buffers(rank, torch_pipeline)
    yield from _deferred(rank, torch_pipeline)
    yield from _few_microbatch_buffers(rank, reducing)
