"""The output head and the loss, whose logits are often the largest tensor of a step."""

from collections.abc import Iterator

import numpy as np

from meshplan.cost import eager_modules
from meshplan.cost.arrays import Column, any_job
from meshplan.cost.dimensions import Weight
from meshplan.cost.matmuls import matmul_operations
from meshplan.cost.operations import Collective, MemoryPass, Operation, Passes
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.tensor_parallel import column_parallel_collectives, tp_route


def _chunks(jobs: Jobs) -> Column:
    return np.where(jobs.recipe.has("loss", "chunked"), jobs.runtime.loss_chunks, 1.0)


def _logits(jobs: Jobs) -> Column:
    """How many logits one chip's loss works on, for one microbatch."""
    return jobs.tokens * jobs.model.vocab / np.where(jobs.recipe.loss_parallel, jobs.layout.tp, 1)


def head_operations(jobs: Jobs, k: Constants) -> Iterator[Operation]:
    """The head's matmuls and the loss, which run once more for each multi-token prediction layer."""
    model, recipe, heads = jobs.model, jobs.recipe, 1 + jobs.model.mtp_layers
    # A chunk's matmul is smaller, and adds to the head's gradient each time.
    head = Weight(model.vocab, model.hidden, column=True, uses=1 / _chunks(jobs), count=heads * _chunks(jobs))
    yield from matmul_operations(jobs, k, head, recomputed=0.0, quantised=False)
    per_logit = np.where(
        recipe.has("loss", "plain") & np.logical_not(jobs.runtime.whole_graph),
        k["plain_loss_traffic"],
        k["loss_traffic"],
    )
    yield MemoryPass(Passes(0.5, 0.5), heads * _logits(jobs) * per_logit)
    if any_job(split := jobs.layout.tp > 1):
        route = tp_route(jobs, k)
        yield from column_parallel_collectives(jobs, route, heads)
        # With a split vocabulary, ranks all-reduce three fp32 numbers for each token: the largest logit, the
        # sum of exponentials and the target's logit.
        yield Collective(
            Passes(heads * (split & recipe.loss_parallel)), "tp", "all_reduce", 12 * jobs.tokens, route
        )
        whole = _logits(jobs) * jobs.machine.element_bytes
        yield Collective(Passes(heads * (split & ~recipe.loss_parallel)), "tp", "all_gather", whole, route)


def loss_bytes(jobs: Jobs, k: Constants) -> tuple[Column, Column]:
    """Bytes at the loss's peak, and bytes of the logits alone."""
    recipe, in_place = jobs.recipe, jobs.runtime.loss_in_place
    logits = _logits(jobs) / _chunks(jobs)
    is_split = recipe.loss_parallel & (jobs.layout.tp > 1)
    fused = np.where(
        in_place, k["in_place_logit_bytes"], k["fused_logit_bytes"] + jobs.runtime.spare_logit_bytes
    )
    # Bytes per logit. An in-place loss has 16-bit logits and one fp32 copy. Torch's own has three fp32
    # copies, or four when the vocabulary is split.
    copied = np.where(in_place, 6.0, 12.0 + 4.0 * (is_split & recipe.has("loss", "plain")))
    per_logit = np.where(recipe.has("loss", "fused") | jobs.runtime.whole_graph, fused, copied)
    peak = logits * per_logit * (1 + jobs.model.mtp_layers / 2)
    logits_only = logits * jobs.machine.element_bytes
    if any_job(eager := jobs.runtime.eager_modules):
        # The footprint adds the input and the output of the last norm, which these figures already have.
        peak = np.where(eager, eager_modules.loss_bytes(jobs, peak) - 2 * jobs.residual_bytes, peak)
        logits_only = np.where(eager & recipe.has("loss", "chunked"), 0.0, logits_only)
    return peak, logits_only
