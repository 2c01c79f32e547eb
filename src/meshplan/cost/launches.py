"""The host's time to launch kernels, and the CUDA graphs that spare it."""

from collections.abc import Sequence

import numpy as np

from meshplan.cost.operations import Launches
from meshplan.cost.table import Constants, Jobs
from meshplan.cost.tree import Column, plus


def launch_seconds(
    jobs: Jobs, k: Constants, launches: Sequence[tuple[Column, Launches]], busy: Column
) -> Column:
    """The gaps between kernels, and the time for which the chip waits for the host that feeds it.

    `launches` come with how many of each there are, and `busy` is the chip's own time for the same work.
    """
    recipe, runtime = jobs.recipe, jobs.runtime
    static: Column = 0.0
    dynamic: Column = 0.0
    for count, each in launches:
        kernels = each.runs.total * (count * each.kernels)
        static, dynamic = (
            (static, plus(dynamic, kernels)) if each.dynamic else (plus(static, kernels), dynamic)
        )
    # With a capacity factor every shape is fixed, so the host need not read the token counts.
    dropless = dynamic * (recipe.capacity_factor == 0)
    static, casts = static + dynamic - dropless, np.where(jobs.machine.quantised, k["fp8_kernels"], 1.0)
    eager_dtensor = runtime.fsdp2 & np.logical_not(recipe.fused_kernels) & (jobs.layout.tp > 1)
    replayed = recipe.has("cuda_graphs", "full") | runtime.whole_graph
    host = k["host_time"] * casts * np.where(eager_dtensor, k["dtensor_host"], 1.0) * np.logical_not(replayed)
    queued = host * (
        static * np.where(recipe.has("cuda_graphs", "partial"), k["ungraphed_share"], 1.0) + dropless
    )
    stalled = host * dropless * k["stalled_share"]  # the chip idles while the host reads token counts
    graphed = recipe.has("cuda_graphs", "partial", "full")
    gaps = (static + dropless) * (k["kernel_gaps"] * casts * np.where(graphed, k["graphed_gaps"], 1.0))
    ready = busy + gaps + stalled
    ready, queued = ready * ready, queued * queued
    return np.sqrt(np.sqrt(ready * ready + queued * queued)) - busy  # the slower of the two sets the pace


def graph_pool_bytes(jobs: Jobs, k: Constants, activations: Column) -> Column:
    """A graph's tensors lie at fixed addresses, so its pool cannot lend them to anything else."""
    return jobs.recipe.has("cuda_graphs", "partial", "full") * k["graph_pool"] * activations
