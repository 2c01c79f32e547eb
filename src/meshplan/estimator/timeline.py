"""A job's pipeline, event by event."""

import numpy as np

from meshplan.cost.price import Price
from meshplan.cost.simulator import Timeline, simulate
from meshplan.cost.step import hop_time
from meshplan.evidence.likeness import work_traits_of
from meshplan.evidence.profiles import tuning_for
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile
from meshplan.spec.stages import chunk_layers
from meshplan.trainers.table import table_of


def pipeline_timeline(job: Job, profile: Profile | None = None) -> Timeline:
    """The simulator's run of the job's schedule, with each chunk's own layers and the head on the last."""
    layout = job.layout
    tuning = tuning_for(profile, job.cluster.hardware_name)
    priced = Price(table_of([job], tuning.figures), tuning.constants_for(work_traits_of([job])))
    times, scale, chunks = priced.times, priced.k["measured_time"], layout.pp * layout.vpp
    first, last = np.arange(chunks) == 0, np.arange(chunks) == chunks - 1
    layers = chunk_layers(job.model.layers, chunks, layout.first_stage_less, layout.last_stage_less)
    each = (
        times.layer * (layers + last * job.model.mtp_layers) + times.head * last + times.embedding * first
    ) * scale
    forward, backward, weight = (
        np.broadcast_to(seconds, chunks).tolist()
        for seconds in (each.forward, each.backward + each.recomputed, each.weight)
    )
    hop = float(np.sum(hop_time(priced.jobs, priced.k) * scale))
    schedule = layout.schedule if layout.pp > 1 else "1f1b"
    return simulate(schedule, layout.pp, layout.vpp, job.microbatches, forward, backward, weight, hop)
