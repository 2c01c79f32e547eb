"""What Accelerate refuses to run."""

from collections.abc import Iterator

import numpy as np

from meshplan.spec.columns import SELECTIVE
from meshplan.trainers import base


def rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    model, workload, layouts = jobs.model, jobs.workload, jobs.layout
    for degree in ("pp", "ep"):
        yield getattr(layouts, degree) == 1, f"{degree} 1: it has no such degree"
    alone = layouts.tp * layouts.cp == 1
    yield (layouts.zero >= 2) | ((layouts.zero == 0) & alone), "zero 2 or 3 (or 0 without tp and cp)"
    yield (
        alone | (layouts.shard > 1) | ((layouts.dp == 1) & (layouts.cp > 1)),
        "shard above 1 beside tp or cp",
    )
    yield layouts.recompute != SELECTIVE, "recompute none or full"
    yield (
        np.logical_not(layouts.sp) | (layouts.tp == 1),
        "sp off: its tensor parallelism keeps sequences whole",
    )
    yield base.no_tp_overlap(layouts)
    yield from base.whole_kv_heads(model, layouts)
    yield from base.even_splits(model, workload, layouts)
    yield from base.sequence_splits(workload, layouts)
    if model.moe:
        yield layouts.etp == layouts.tp, "etp = tp"
