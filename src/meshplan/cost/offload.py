"""Offloading: tensors that wait in the host's memory, and cross its link when they are needed."""

from collections.abc import Iterator

import numpy as np

from meshplan.cost.arrays import Column
from meshplan.cost.collectives import exposed
from meshplan.cost.operations import HostTransfer, Operation, Passes
from meshplan.cost.table import Constants, Jobs

LAYERS_IN_TRANSIT = 2  # layers whose offloaded activations are on the chip: one in use, one being copied


def offloads(jobs: Jobs, what: str) -> Column:
    return jobs.recipe.has("offload", what)


def host_rate(jobs: Jobs, k: Constants) -> Column:
    return jobs.machine.host_bandwidth * k["host_link_efficiency"]


def activation_transfers(offloaded_bytes: Column) -> Iterator[Operation]:
    """A layer's saved tensors leave after its forward pass, and return before its backward pass."""
    yield HostTransfer(Passes(1.0, 1.0), offloaded_bytes)


def exposed_offload(k: Constants, traffic: Passes, work: Passes) -> Passes:
    share, backward = k["offload_overlap"], work.total - work.forward
    return Passes(exposed(traffic.forward, work.forward, share), exposed(traffic.backward, backward, share))


def host_update_seconds(jobs: Jobs, k: Constants, params: Column) -> Column:
    """An offloaded optimizer runs on the host's cores, which all its chips share.

    XLA instead streams the state through the chip, which is counted as traffic.
    """
    on_host = offloads(jobs, "optimizer") & np.logical_not(jobs.runtime.whole_graph)
    return on_host * params * jobs.machine.host_chips / k["host_update_rate"]


def offloaded_share(jobs: Jobs) -> Column:
    """The share of the saved activations that goes to the host."""
    return offloads(jobs, "activations") * np.where(
        jobs.recipe.offload_share > 0, jobs.recipe.offload_share, 1.0
    )
