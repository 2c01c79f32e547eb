"""Context parallelism: each rank holds a piece of every sequence, and attention needs the other pieces."""

from collections.abc import Iterator

import numpy as np

from meshplan.cost.arrays import Column, any_job
from meshplan.cost.collectives import all_gather_route, all_to_all_route, exposed, send_route, span_of
from meshplan.cost.operations import Collective, Operation, Passes
from meshplan.cost.recompute import Recomputed
from meshplan.cost.table import Constants, Jobs


def key_value_bytes(jobs: Jobs) -> Column:
    """The keys and values of a microbatch's whole sequences, for this rank's heads."""
    mixing, layout = jobs.model.mixing, jobs.layout
    width = np.maximum(mixing.kv_heads / layout.tp, 1) * (mixing.qk_dim + mixing.v_dim) * mixing.softmax_share
    return layout.micro_batch * jobs.seq_len * width * jobs.machine.element_bytes


def _swapped_bytes(jobs: Jobs) -> Column:
    """Bytes of Ulysses' all-to-alls, which turn a split by sequence into a split by head, and back."""
    mixing, layout = jobs.model.mixing, jobs.layout
    heads = mixing.heads / layout.tp + np.maximum(mixing.kv_heads / layout.tp, layout.cp)
    return jobs.tokens * heads * (mixing.qk_dim + mixing.v_dim) * jobs.machine.element_bytes


def _uses(jobs: Jobs, exchange: str) -> Column:
    return jobs.recipe.has("cp_exchange", exchange) & (jobs.layout.cp > 1)


def cp_operations(jobs: Jobs, k: Constants, recomputed: Recomputed) -> Iterator[Operation]:
    machine, cp, tp, redone = jobs.machine, jobs.layout.cp, jobs.layout.tp, recomputed.attention
    span = span_of(machine, cp, tp)
    if any_job(ring := _uses(jobs, "ring")):  # on the way back, gradients travel with the keys and values
        sent = key_value_bytes(jobs) * (1 - 1 / cp)
        route = send_route(machine, k, tp, cp)
        yield Collective(Passes(1.0, 2.0, recomputed=redone) * ring, "cp", "send_recv", sent, route, cp - 1)
    if any_job(gathers := _uses(jobs, "all-gather")):
        size, route = key_value_bytes(jobs), all_gather_route(machine, k, span)
        runs = Passes(
            1.0, np.logical_not(jobs.runtime.keeps_gathered_input), recomputed=redone + recomputed.alternate
        )
        yield Collective(runs * gathers, "cp", "all_gather", size, route)
        yield Collective(Passes(backward=gathers), "cp", "reduce_scatter", size, route)
    if any_job(ulysses := _uses(jobs, "all-to-all")):
        runs = Passes(1.0, 1.0, recomputed=redone) * ulysses
        route = all_to_all_route(machine, k, span)
        yield Collective(runs, "cp", "all_to_all", _swapped_bytes(jobs), route, 4.0)


def cp_saved_bytes(jobs: Jobs) -> Column:
    """Extra bytes that attention saves under cp.

    These are the other ranks' keys and values, or under Ulysses a second copy of its output.
    """
    mixing, layout = jobs.model.mixing, jobs.layout
    keeps = _uses(jobs, "all-gather") & jobs.runtime.keeps_gathered_input
    output = jobs.tokens * mixing.heads * mixing.v_dim / layout.tp * jobs.machine.element_bytes
    return keeps * key_value_bytes(jobs) * (1 - 1 / layout.cp) + _uses(jobs, "all-to-all") * output


def exposed_cp(jobs: Jobs, k: Constants, traffic: Passes, attention: Passes) -> Passes:
    """A ring overlaps with attention. After an all-gather, all wait for the rank with most unmasked keys."""
    share = _uses(jobs, "ring") * k["cp_overlap"]
    forward = exposed(traffic.forward, attention.forward, share)
    recomputed = traffic.recomputed * (forward / np.maximum(traffic.forward, 1e-30))
    uneven = _uses(jobs, "all-gather") * k["cp_imbalance"] * (1 - 1 / jobs.layout.cp)
    waiting: Passes = attention * uneven
    return waiting + Passes(
        forward, exposed(traffic.backward, attention.backward, share), recomputed=recomputed
    )
