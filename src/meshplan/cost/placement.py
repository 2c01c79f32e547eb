"""Where each rank sits, in the order that the collectives assume."""

from collections.abc import Iterable
from dataclasses import dataclass

from meshplan.catalog.hardware import chip_of
from meshplan.cost.machine import machine_of
from meshplan.spec.job import Job


@dataclass(frozen=True)
class RankPlace:
    rank: int
    node: int  # the node, NVLink domain or slice
    tp: int
    cp: int
    dp: int
    pp: int
    ep: int


def rank_coordinates(job: Job, ranks: Iterable[int]) -> list[RankPlace]:
    layout = job.layout
    domain = int(machine_of(job.cluster, chip_of(job.cluster), job.workload.precision).domain)
    return [
        RankPlace(
            rank,
            node=rank // domain,
            tp=rank % layout.tp,
            cp=rank // layout.tp % layout.cp,
            dp=rank // (layout.tp * layout.cp) % layout.dp,
            pp=rank // (layout.tp * layout.cp * layout.dp),
            ep=rank // layout.etp % layout.ep,
        )
        for rank in ranks
    ]
