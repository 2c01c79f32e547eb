"""What Accelerate refuses to run."""

from collections.abc import Iterator

import numpy as np

from meshplan.trainers import base
from meshplan.trainers.transformers import script_rules, sharding_rules


def rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    layouts = jobs.layout
    for degree in ("pp", "ep"):
        yield getattr(layouts, degree) == 1, f"{degree} 1: it has no such degree"
    alone = layouts.tp * layouts.cp == 1
    yield (layouts.zero >= 2) | ((layouts.zero == 0) & alone), "zero 2 or 3 (or 0 without tp and cp)"
    yield np.logical_not(jobs.recipe.has("sharded_by", "deepspeed")), "sharded_by fsdp"
    # FSDP with nothing to shard or to offload is launched as plain data parallelism.
    busy = (layouts.shard * layouts.cp > 1) | np.logical_not(alone) | sharding_rules.offloads_state(jobs)
    yield from sharding_rules.where(busy & (layouts.zero >= 2), sharding_rules.under_fsdp(jobs))
    yield from sharding_rules.where(np.logical_not(busy) | (layouts.zero < 2), sharding_rules.unsharded(jobs))
    yield from script_rules.rules(jobs)
