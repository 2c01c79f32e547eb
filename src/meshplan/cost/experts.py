"""Mixtures of experts: the load on the fullest rank, the four dispatchers, and overlapping their traffic."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from meshplan.cost.arrays import Column, any_job
from meshplan.cost.collectives import all_gather_route, all_to_all_route, exposed, forwarding_route, span_of
from meshplan.cost.operations import Collective, Launches, MemoryPass, Operation, Passes
from meshplan.cost.recompute import Recomputed
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.tensor_parallel import tp_route

_DEEPEP_NODE = 8  # DeepEP uses NVLink among this many ranks, even in a larger NVLink domain


def expert_load(jobs: Jobs, k: Constants) -> Column:
    """The busiest rank's tokens, as a multiple of the mean. That rank sets both the time and the memory.

    The busiest of n ranks lies about √(2 ln n) standard deviations above the mean.
    """
    model, recipe = jobs.model, jobs.recipe
    spread = k["rank_load_spread"] * np.sqrt(2 * np.log(jobs.layout.ep))
    fullest = np.minimum(1 + spread, model.experts / np.maximum(model.top_k, 1))
    dropless = np.where(recipe.has("routing", "learned"), fullest, 1.0)
    return np.where(recipe.capacity_factor > 0, recipe.capacity_factor, dropless)


def routed_tokens(jobs: Jobs, k: Constants) -> Column:
    """Tokens that a rank's experts receive, before multiplying by top_k."""
    return jobs.tokens * jobs.layout.etp / jobs.layout.tp * expert_load(jobs, k)


def routed_elements(jobs: Jobs, k: Constants) -> Column:
    return routed_tokens(jobs, k) * jobs.model.top_k * jobs.model.routed_width


def gathered_token_bytes(jobs: Jobs) -> Column:
    """The allgather dispatcher gives every rank the tokens of its whole group."""
    layout = jobs.layout
    gathers = jobs.recipe.has("dispatcher", "allgather")
    own = jobs.tokens / layout.tp * jobs.model.routed_width * jobs.machine.element_bytes
    return gathers * own * layout.ep * layout.etp


def _redoes_output(jobs: Jobs) -> Column:
    """Whether recomputation repeats the collective that returns the experts' outputs.

    If it stops once it has all that the backward pass needs, it gets that far only to reach shared experts.
    """
    return np.logical_not(jobs.runtime.stops_recompute_early) | (jobs.model.sparse.split_params > 0)


def _dispatch(jobs: Jobs, k: Constants, recomputed: Recomputed) -> Iterator[Operation]:
    """Tokens go to their experts and come back, in 16 bits whatever the precision."""
    machine, layout, recipe = jobs.machine, jobs.layout, jobs.recipe
    received = routed_elements(jobs, k) * machine.element_bytes
    there_and_back = Passes(2.0, 2.0, recomputed=2 * recomputed.moe)
    has_ep = layout.ep > 1
    gathers = Passes(1.0, 1.0, recomputed=recomputed.moe + recomputed.alternate)
    scatters = Passes(1.0, 1.0, recomputed=recomputed.moe * _redoes_output(jobs))
    if any_job(uses_all_to_all := recipe.has("dispatcher", "alltoall")):
        # With etp, torch all-gathers the tokens before it dispatches them. Others all-gather after the
        # dispatch.
        sent = np.where(jobs.runtime.fsdp2, received, received / layout.etp)
        route = all_to_all_route(machine, k, span_of(machine, layout.ep, layout.etp))
        yield Collective(there_and_back * (uses_all_to_all & has_ep), "ep", "all_to_all", sent, route)
        if any_job(has_etp := uses_all_to_all & (layout.etp > 1)):
            gathered = np.where(jobs.runtime.fsdp2, jobs.residual_bytes / layout.tp * layout.etp, received)
            route = all_gather_route(machine, k, span_of(machine, layout.etp, 1))
            yield Collective(gathers * has_etp, "ep", "all_gather", gathered, route)
            yield Collective(scatters * has_etp, "ep", "reduce_scatter", gathered, route)
    group = layout.ep * layout.etp
    if any_job(fused := recipe.has("dispatcher", "deepep", "hybridep") & (group > 1)):
        node = np.where(
            recipe.has("dispatcher", "deepep"), np.minimum(machine.domain, _DEEPEP_NODE), machine.domain
        )
        span = span_of(replace(machine, domain=node), group, 1)
        route = forwarding_route(machine, k, span, jobs.model.top_k * layout.etp)
        yield Collective(there_and_back * fused, "ep", "all_to_all", received, route)
    if any_job(uses_all_gather := recipe.has("dispatcher", "allgather") & (group > 1)):
        size = gathered_token_bytes(jobs)
        route = all_gather_route(machine, k, span_of(machine, group, 1))
        yield Collective(gathers * uses_all_gather, "ep", "all_gather", size, route)
        yield Collective(scatters * uses_all_gather, "ep", "reduce_scatter", size, route)


def _routing(jobs: Jobs, k: Constants, recomputed: Recomputed) -> Iterator[Operation]:
    """Scoring tokens, sorting them by expert and back, and launching the experts."""
    recipe, runtime, size = jobs.recipe, jobs.runtime, jobs.machine.element_bytes
    unfused_factor = np.where(runtime.fuses_routing, 1.0, k["stock_routing"])
    redone = recomputed.moe + recomputed.alternate
    # The fused dispatchers sort as they send, where the others sort before and after.
    sorts = np.where(
        recipe.has("dispatcher", "deepep", "hybridep"), k["fused_permute_passes"], k["permute_passes"]
    )
    moved = routed_elements(jobs, k) * size * sorts * unfused_factor + gathered_token_bytes(jobs)
    yield MemoryPass(Passes(1.0, 1.5, recomputed=redone), moved)
    runs = Passes(1 / 3, 2 / 3, recomputed=redone / 3)
    experts = jobs.model.experts / jobs.layout.ep
    kernels_per_expert = np.where(
        recipe.has("expert_kernels", "looped"),
        k["looped_kernels"],
        runtime.launches_each_expert * k["expert_kernels"],
    )
    yield Launches(runs, k["moe_kernels"] * unfused_factor / 2)
    yield Launches(runs, k["moe_kernels"] * unfused_factor / 2 + kernels_per_expert * experts, dynamic=True)


def expert_operations(jobs: Jobs, k: Constants, recomputed: Recomputed) -> Iterator[Operation]:
    yield from _dispatch(jobs, k, recomputed)
    yield from _routing(jobs, k, recomputed)
    # Even without sp, each tp rank routes only its share of the tokens, and then gathers the results.
    if any_job(shares := (jobs.layout.tp > 1) & ~jobs.layout.sp):
        route = tp_route(jobs, k)
        again = (recomputed.moe + recomputed.alternate) * _redoes_output(jobs)
        yield Collective(
            Passes(1.0, 1.0, recomputed=again) * shares, "tp", "all_gather", jobs.residual_bytes, route
        )
        weights = jobs.tokens * jobs.model.top_k * jobs.machine.element_bytes
        yield Collective(Passes(backward=shares), "tp", "all_gather", weights, route)


def exposed_ep(jobs: Jobs, k: Constants, traffic: Passes, work: Column) -> Passes:
    """With ep_overlap, one microbatch's forward pass runs beside another's backward pass.

    That leaves out the step's first forward pass and last backward pass, which have no partner.
    """
    if not any_job(jobs.recipe.ep_overlap):
        return traffic
    share = jobs.recipe.ep_overlap * k["ep_overlap"] * (1 - 1 / jobs.microbatches)
    total = traffic.total
    left: Passes = traffic * (exposed(total, work, share) / np.maximum(total, 1e-30))
    return left
