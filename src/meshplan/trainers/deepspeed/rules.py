"""What DeepSpeed refuses to run."""

from collections.abc import Iterator

from meshplan.spec.columns import SELECTIVE
from meshplan.trainers import base


def rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    layouts = jobs.layout
    for degree in ("tp", "cp", "pp", "ep", "etp"):
        yield getattr(layouts, degree) == 1, f"{degree} 1: only its data parallelism is exported"
    yield (layouts.zero == 0) | (layouts.shard == layouts.dp), "shard = dp: ZeRO shards over all ranks"
    yield layouts.recompute != SELECTIVE, "recompute none or full"
