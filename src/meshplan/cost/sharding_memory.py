"""Gradients and gathered weights through the backward pass, without a pipeline.

FSDP works on one unit at a time: the head, each layer, then the embedding. Each unit prefetches the next
one's weights, and keeps its flattened gradient until the next unit has made its own. `meshplan rehearse`
counts the same tensors.
"""

from collections.abc import Iterator

import numpy as np

from meshplan.cost.arrays import Column, any_job
from meshplan.cost.operations import BOTTOM_LAYER, EMBEDDING, HEAD, LOSS, REDUCTION, TOP_LAYER, Buffer
from meshplan.cost.rank import Rank
from meshplan.cost.sharding import reduces_by_layer, regathers

GRADIENTS, COPIES = "gradients", "gathered or cast weights"
REDUCING = "gradients being reduced"


def _units(rank: Rank) -> tuple[Column, Column]:
    """How FSDP groups the embedding and the head.

    Gives whether each is a unit of its own, and how many vocabulary-sized matrices the last unit holds.
    """
    jobs = rank.jobs
    separate_units = np.logical_not(jobs.model.tied | jobs.runtime.keeps_embedding_gathered)
    return separate_units, np.where(separate_units | jobs.model.tied, 1, 2)


def _is_one_microbatch(rank: Rank) -> Column:
    """Whether the step is one microbatch, so that gradients appear and weights are freed layer by layer."""
    jobs = rank.jobs
    stays = jobs.recipe.has("cuda_graphs", "full")  # a graph needs its gradients at the same addresses
    return jobs.runtime.frees_gradients & (jobs.microbatches == 1) & (jobs.layout.pp == 1) & ~stays


def passing_state(rank: Rank) -> Iterator[Buffer]:
    """What a step of one microbatch has not yet made, or has already freed, as negative bytes."""
    if not any_job(single := _is_one_microbatch(rank)):
        return
    separate_units, embeddings = _units(rank)
    gradients = single * rank.whole("gradients")
    head = single * separate_units * rank.embedding("gradients")
    last_unit = single * embeddings * rank.embedding("gradients")
    yield Buffer(GRADIENTS, -gradients, (LOSS, HEAD), "gradients")
    yield Buffer(GRADIENTS, head - gradients, (TOP_LAYER,), "gradients")
    yield Buffer(GRADIENTS, -last_unit - single * rank.layer("gradients"), (BOTTOM_LAYER,), "gradients")
    yield Buffer(GRADIENTS, -last_unit, (EMBEDDING, REDUCTION), "gradients")
    copies, embedding = single * rank.whole("copies"), single * rank.embedding("copies")
    yield Buffer(COPIES, -embedding * separate_units, (HEAD, TOP_LAYER))
    yield Buffer(COPIES, embeddings * embedding + single * rank.layer("copies") - copies, (BOTTOM_LAYER,))
    yield Buffer(COPIES, embeddings * embedding - copies, (EMBEDDING,))
    yield Buffer(COPIES, -copies, (REDUCTION,))


def unit_buffers(rank: Rank) -> Iterator[Buffer]:
    """The gathered weights and unreduced gradients of the FSDP units that are at work at each moment."""
    jobs, saved = rank.jobs, rank.footprint.body.saved_bytes
    by_unit = (jobs.layout.pp == 1) & np.logical_not(jobs.runtime.whole_graph)
    gathers = by_unit & regathers(jobs)
    reduces = by_unit & (jobs.runtime.fsdp2 | reduces_by_layer(jobs))
    separate_units, embeddings = _units(rank)
    layer = gathers * rank.layer("gathered")
    embedding = gathers * embeddings * rank.embedding("gathered")
    if any_job(gathers):
        yield Buffer(COPIES, embedding, (LOSS, EMBEDDING))
        yield Buffer(COPIES, separate_units * layer, (HEAD,))
        yield Buffer(COPIES, 2 * layer + np.logical_not(separate_units) * embedding, (TOP_LAYER,))
        yield Buffer(COPIES, layer + np.where(separate_units, embedding, layer + embedding), (BOTTOM_LAYER,))
    if any_job(reduces):
        flat = reduces * rank.layer("wire")
        done = _is_one_microbatch(rank) * (rank.layer("gradients") - rank.layer("copies"))
        # A layer's reduction allocates its buffers when the next layer is gathered but has not yet started.
        reduced = reduces * (rank.layer("reducing") - layer - rank.layer_workspace)
        # Where they share a unit, the head's gradient waits until the embedding's is made.
        waiting = (reduces & np.logical_not(separate_units)) * rank.embedding("fresh")
        below_head = np.maximum(
            (reduces & separate_units) * rank.embedding("wire"),
            reduces * (np.maximum(flat + done, reduced) - saved),
        )
        yield Buffer(
            REDUCING,
            (reduces & separate_units) * (rank.embedding("reducing") - rank.embedding("fresh")),
            (HEAD,),
        )
        # A chunked loss adds up the head's gradient, and reduces it, before any activation is freed.
        in_chunks = reduces & jobs.recipe.has("loss", "chunked") & np.logical_not(jobs.runtime.eager_modules)
        yield Buffer("the head's gradient", in_chunks * rank.embedding("wire"), (LOSS, HEAD))
        yield Buffer(REDUCING, below_head + waiting, (TOP_LAYER,))
        yield Buffer(REDUCING, reduces * np.maximum(flat, reduced - done) + waiting, (BOTTOM_LAYER,))
        yield Buffer(REDUCING, flat, (EMBEDDING,))
        yield Buffer(REDUCING, reduces * embeddings * rank.embedding("reducing"), (REDUCTION,))
    if any_job(all_reduced := rank.whole("all_reduced")):
        before_embedding = all_reduced - rank.embedding("all_reduced")
        yield Buffer("all-reduce buffers", before_embedding, (BOTTOM_LAYER, EMBEDDING, REDUCTION))
    # A tied embedding's two gradients, and their sum, exist at once. Untied, each matrix has one gradient.
    dense = np.where(reduces, embeddings + 2 * jobs.model.tied, 1 + jobs.model.tied)
    yield Buffer("the embedding's gradient", by_unit * dense * rank.embedding("fresh"), (EMBEDDING,))
