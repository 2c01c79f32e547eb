"""What transformers refuses to run, alone or under the library that shards it."""

from collections.abc import Iterator

import numpy as np

from meshplan.trainers import base
from meshplan.trainers.transformers import script_rules, sharding_rules
from meshplan.trainers.transformers.sharding_rules import where


def rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    layouts = jobs.layout
    for degree in ("pp", "ep"):
        yield getattr(layouts, degree) == 1, f"{degree} 1: the export has no such degree"
    fsdp, deepspeed = jobs.recipe.has("sharded_by", "fsdp"), jobs.recipe.has("sharded_by", "deepspeed")
    neither = np.logical_not(fsdp | deepspeed)
    yield fsdp | deepspeed | (layouts.zero == 0), "sharded_by fsdp or deepspeed for zero above 0"
    yield from where(neither, sharding_rules.unsharded(jobs))
    yield from where(fsdp, sharding_rules.under_fsdp(jobs))
    yield from where(deepspeed, sharding_rules.under_deepspeed(jobs))
    yield from script_rules.rules(jobs)
