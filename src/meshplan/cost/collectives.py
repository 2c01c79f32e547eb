"""Seconds that a group of ranks spends in a collective, given where its ranks sit.

Ranks are numbered with tp varying fastest, then cp, dp and pp; experts use etp, ep, then their own dp. A
group is `size` ranks that lie `stride` apart. All groups of a kind communicate at once.

A domain is the chips that fast links join: a node, an NVLink rack or a TPU slice. "Inside" and "scale-up"
mean those links. "Outside" and "scale-out" mean the network between domains.
"""

from dataclasses import dataclass

import numpy as np

from meshplan.catalog.hardware import LARGEST_HOST
from meshplan.cost.arrays import Column, any_job
from meshplan.cost.machine import Machine
from meshplan.cost.table import Constants


@dataclass(frozen=True)
class Span:
    """How a group of `size` ranks lies over nodes, NVLink domains or slices."""

    size: Column
    inside: Column  # members in each domain
    domains: Column


@dataclass(frozen=True)
class Route:
    """A collective's cost: seconds for each byte, and seconds for each call."""

    per_byte: Column
    latency: Column

    def time(self, size: Column, calls: Column = 1.0) -> Column:
        return size * self.per_byte + calls * self.latency


def span_of(machine: Machine, size: Column, stride: Column) -> Span:
    domains = np.ceil(size / np.maximum(np.floor(machine.domain / stride), 1))
    # A group that does not divide a node, such as 3 in 8, sometimes straddles two, and all wait for it.
    straddles = (machine.domain % (size * stride) > 0) & (machine.chips > machine.domain) & (size > 1)
    domains = np.where(straddles & (machine.domain <= LARGEST_HOST) & (domains == 1), 2.0, domains)
    return Span(size, size / domains, domains)


def _torus_axes(machine: Machine, span: Span) -> Column:
    """How many axes a group can use: all if it fills the slice, and half if it has the square root."""
    return np.maximum(machine.axes * np.log(span.inside) / np.log(np.maximum(machine.domain, 2)), 1.0)


def scale_up_rate(machine: Machine, k: Constants, span: Span) -> Column:
    rate = machine.up_bandwidth * np.where(machine.pcie, k["pcie_efficiency"], k["scale_up_efficiency"])
    if any_job(machine.mesh):
        peers = np.maximum(span.inside - 1, 1) / np.maximum(machine.domain - 1, 1)
        rate = rate * np.where(machine.mesh, np.minimum(peers, 1.0), 1.0)
    if any_job(machine.torus):
        links = _torus_axes(machine, span) * np.where(machine.wraps, 2.0, k["open_axis_links"])
        rate = np.where(machine.torus, machine.up_bandwidth * links * k["torus_efficiency"], rate)
    return rate


def scale_out_rate(machine: Machine, k: Constants, span: Span) -> Column:
    """One chip's share of the network, which congests as a group spreads over more of it."""
    efficiency = np.where(machine.torus, k["dcn_efficiency"], k["scale_out_efficiency"])
    return machine.out_bandwidth * efficiency / (1 + k["congestion"] * np.log2(span.domains))


def _latency(machine: Machine, k: Constants, span: Span) -> Column:
    ring = k["hop_latency"] * (span.size - span.domains) + k["network_latency"] * (span.domains - 1)
    on_torus = k["hop_latency"] * np.sqrt(span.inside) + k["network_latency"] * (span.domains - 1)
    measured = np.where(span.domains > 1, k["measured_outside_latency"], k["measured_inside_latency"])
    return (span.size > 1) * (k["collective_latency"] + np.where(machine.torus, on_torus, ring)) * measured


def all_gather_route(machine: Machine, k: Constants, span: Span) -> Route:
    """An all-gather or a reduce-scatter, per byte of the whole array. An all-reduce is one of each."""
    ring = (span.size - 1) / span.size
    inside = ring * (span.inside > 1) / (scale_up_rate(machine, k, span) * k["measured_inside_gather"])
    # On GPUs every shard crosses the network. TPUs reduce within the slice first, so fewer bytes cross.
    crossing = np.where(machine.torus, (span.domains - 1) / span.domains, ring * (span.domains > 1))
    outside = crossing / (span.inside * scale_out_rate(machine, k, span) * k["measured_outside_gather"])
    return Route(np.maximum(inside, outside), _latency(machine, k, span))


def all_to_all_route(machine: Machine, k: Constants, span: Span) -> Route:
    """An all-to-all, per byte that one rank has to deliver."""
    hops: Column = 1.0
    if any_job(machine.torus):
        # A byte travels a quarter of the way round each axis, and takes a link at every hop.
        axes = _torus_axes(machine, span)
        hops = np.where(machine.torus, np.maximum(axes * span.inside ** (1 / axes) / 4, 1.0), 1.0)
    fast = scale_up_rate(machine, k, span) * k["all_to_all_inside"] * k["measured_inside_exchange"]
    slow = scale_out_rate(machine, k, span) * k["all_to_all_outside"] * k["measured_outside_exchange"]
    inside = hops * (span.inside - 1) / span.inside / fast
    outside = (span.domains - 1) / span.domains / slow
    return Route(np.maximum(inside, outside), _all_to_all_latency(k, span))


def forwarding_route(machine: Machine, k: Constants, span: Span, copies: Column) -> Route:
    """The all-to-all of DeepEP and HybridEP, for tokens that each go to `copies` experts.

    A token is sent only once to each node and to each rank. After it has crossed the network it is forwarded
    within the node, so the two links overlap only in part.
    """

    def sent(places: Column) -> Column:
        """The share of the copies that must travel, if each goes to one of `places` at random."""
        reached = places * (1 - (1 - 1 / places) ** copies)
        return reached * (places - 1) / places / np.maximum(copies, 1)

    links = scale_up_rate(machine, k, span) / k["scale_up_efficiency"]
    fast = np.minimum(links * k["forwarding_inside"] * k["measured_inside_exchange"], machine.up_bandwidth)
    slow = scale_out_rate(machine, k, span) * k["forwarding_outside"] * k["measured_outside_exchange"]
    inside = sent(span.size) * (span.inside > 1) / fast
    outside = sent(span.domains) / slow
    return Route(np.hypot(inside, outside), _all_to_all_latency(k, span))


def _all_to_all_latency(k: Constants, span: Span) -> Column:
    return (span.size > 1) * k["collective_latency"] * (1 + np.log2(span.size))


def send_route(machine: Machine, k: Constants, stride: Column, size: Column) -> Route:
    """A send to the next of `size` ranks, over the slowest link on the way."""
    crosses = stride * size > machine.domain
    pair = Span(2.0, 2.0, 1.0)
    inside = scale_up_rate(machine, k, pair) * k["measured_inside_gather"]
    outside = scale_out_rate(machine, k, pair) * k["measured_outside_gather"]
    return Route(1 / np.where(crosses, np.minimum(inside, outside), inside), k["collective_latency"])


def exposed(traffic: Column, window: Column, share: Column) -> Column:
    """The seconds of `traffic` that stay exposed when it overlaps with `window` seconds of computation.

    The hidden part is `share` times a smooth minimum of the two, as they never line up perfectly.
    """
    return traffic - share * traffic * window / np.sqrt(traffic * traffic + window * window + 1e-30)
