"""A job's pipeline, event by event."""

import numpy as np

from meshplan.cost.price import microbatch_of
from meshplan.cost.simulator import Timeline, simulate
from meshplan.cost.step import hop_time, layer_time
from meshplan.cost.table import Jobs
from meshplan.evidence.likeness import work_traits_of
from meshplan.evidence.tuning import tuning_for
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile
from meshplan.spec.stages import chunk_layers


def pipeline_timeline(job: Job, profile: Profile | None = None) -> Timeline:
    """The simulator's run of the job's schedule, with each chunk's own layers and the head on the last."""
    layout, tuning = job.layout, tuning_for(profile, job.cluster.hardware_name)
    table, k = Jobs.of([job], tuning.figures), tuning.constants_for(work_traits_of([job]))
    microbatch = microbatch_of(table, k)
    pace = microbatch.pace
    chunks = layout.pp * layout.vpp
    last = np.arange(chunks) == chunks - 1
    layers = chunk_layers(job.model.layers, chunks, layout.first_stage_less, layout.last_stage_less)
    scale = (layers + last * job.model.mtp_layers) * layer_time(table, k, pace) / pace.layer.total
    forward, backward, weight = (
        ((scale * getattr(pace.layer, name) + last * getattr(pace.head, name)) * k["measured_time"]).tolist()
        for name in ("forward", "backward", "weight")
    )
    hop = (hop_time(table, k, microbatch.held) * k["measured_time"]).item()
    schedule = layout.schedule if layout.pp > 1 else "1f1b"
    return simulate(schedule, layout.pp, layout.vpp, job.microbatches, forward, backward, weight, hop)
