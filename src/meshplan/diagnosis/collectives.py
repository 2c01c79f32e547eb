"""How much of a collective's time is transfer, and how much is waiting for a late rank.

The last rank to arrive waits for nobody, so a collective's shortest time on any rank is its transfer time.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from meshplan.diagnosis.activity import Activity
from meshplan.diagnosis.result import Traffic
from meshplan.readers.nccl import bus_factor
from meshplan.readers.text import MIB
from meshplan.readers.traces import Channel
from meshplan.spec.profile import Collective

_COLLECTIVES: dict[str | None, Collective] = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
}
_LARGE_SHARE = MIB  # bytes for each rank; a smaller message's time is mostly latency


@dataclass(frozen=True)
class Collectives:
    traffic: dict[tuple[Channel, int | None], Traffic]  # by channel, and by stage where groups are unnamed
    waiting_s: dict[int, float]  # by index in the activities, for those whose peers were traced


def collectives_of(activities: Sequence[Activity]) -> Collectives:
    members: dict[tuple[Channel, int | None], list[int]] = defaultdict(list)
    for place, activity in enumerate(activities):
        for channel in activity.calls:
            if channel.collective in _COLLECTIVES:
                members[channel, None if channel.group else activity.stage].append(place)
    traffic, waiting = {}, defaultdict[int, float](float)
    for (channel, stage), places in members.items():
        # Calls pair up by their order, so only where each rank has as many.
        count = max(len(activities[place].calls[channel]) for place in places)
        places = [place for place in places if len(activities[place].calls[channel]) == count]
        times, sizes = np.array([activities[place].calls[channel] for place in places]).transpose(2, 0, 1)
        transfer, collective = times.min(axis=0), _COLLECTIVES[channel.collective]
        for place, own in zip(places, times, strict=True) if len(places) > 1 else ():
            waiting[place] += float((own - transfer).sum())
        ranks = max(channel.size, len(places))
        large = (sizes[0] >= _LARGE_SHARE * ranks) & (transfer > 0) & (ranks > 1)
        on_bus = sizes[0][large].sum() * bus_factor(collective, ranks)
        traffic[channel, stage] = Traffic(
            group=channel.role,
            collective=collective,
            ranks=ranks,
            ranks_traced=len(places),
            calls=count,
            transfer_s=float(transfer.sum()),
            bus_bandwidth=float(on_bus / transfer[large].sum()) if large.any() else None,
        )
    return Collectives(traffic, dict(waiting))
