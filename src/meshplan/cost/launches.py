"""The host's time to launch kernels, and the CUDA graphs that spare it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from meshplan.cost.arrays import Column, plus, times
from meshplan.cost.operations import Launches, Passes
from meshplan.cost.table import Constants, Jobs


def _wait(jobs: Jobs, k: Constants, static: Column, dynamic: Column, busy: Column, host: Column) -> Column:
    """Seconds that launches add to one pass, whose kernels keep the chip `busy` for so many seconds.

    `static` counts kernels of fixed shape, and `dynamic` those whose shape depends on the routing. Both
    are in the units of `Launches`, and the host takes `host` seconds for each unit.
    """
    recipe, casts = jobs.recipe, np.where(jobs.machine.quantised, k["fp8_kernels"], 1.0)
    # With a capacity factor every shape is fixed, so the host need not read the token counts.
    dropless = times(dynamic, recipe.capacity_factor == 0)
    kernels = plus(static, dynamic)
    ungraphed = np.where(recipe.has("cuda_graphs", "partial"), k["ungraphed_share"], 1.0)
    host_s = (host * casts) * plus((kernels - dropless) * ungraphed, dropless)
    stalled = times(dropless, host * casts * k["stalled_share"])  # the chip idles while the host reads them
    graphed = recipe.has("cuda_graphs", "partial", "full")
    gaps = kernels * (k["kernel_gaps"] * casts * np.where(graphed, k["graphed_gaps"], 1.0))
    chip_s = busy + plus(gaps, stalled)
    # The slower of the chip and the host sets the pace. This is a smooth maximum of the two.
    chip_squared, host_squared = chip_s * chip_s, host_s * host_s
    return np.sqrt(np.sqrt(chip_squared * chip_squared + host_squared * host_squared)) - busy


def launch_seconds(
    jobs: Jobs, k: Constants, launches: Sequence[tuple[Column, Launches]], busy: Passes
) -> Passes:
    """The gaps between kernels, and the time for which the chip waits for the host to launch them.

    `launches` come with how many of each there are, and `busy` is the chip's own time for the same work. The
    host can run only a little ahead of the chip, so the forward and backward passes are priced separately.
    """
    recipe, runtime = jobs.recipe, jobs.runtime
    static, dynamic = (
        sum(
            (each.runs * (count * each.kernels) for count, each in launches if each.dynamic == kind), Passes()
        )
        for kind in (False, True)
    )
    eager_dtensor = runtime.fsdp2 & np.logical_not(recipe.fused_kernels) & (jobs.layout.tp > 1)
    replayed = recipe.has("cuda_graphs", "full") | runtime.whole_graph
    host = k["host_time"] * np.where(eager_dtensor, k["dtensor_host"], 1.0) * np.logical_not(replayed)
    forward = _wait(jobs, k, static.forward, dynamic.forward, busy.forward, host)
    backward_busy = busy.total - busy.forward
    backward = _wait(
        jobs, k, static.total - static.forward, dynamic.total - dynamic.forward, backward_busy, host
    )
    waiting: Passes = busy * (backward / backward_busy)
    return replace(waiting, forward=forward)


def graph_pool_bytes(jobs: Jobs, k: Constants, activations: Column) -> Column:
    """A graph's tensors lie at fixed addresses, so its pool cannot lend them to anything else."""
    return jobs.recipe.has("cuda_graphs", "partial", "full") * k["graph_pool"] * activations
