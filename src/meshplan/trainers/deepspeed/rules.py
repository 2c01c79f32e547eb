"""What DeepSpeed refuses to run."""

from collections.abc import Iterator

import numpy as np

from meshplan.trainers import base
from meshplan.trainers.transformers import script_rules, sharding_rules


def rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    yield from sharding_rules.under_deepspeed(jobs)
    yield np.logical_not(jobs.recipe.has("sharded_by", "fsdp")), "sharded_by deepspeed"
    yield from script_rules.rules(jobs)
