"""What Megatron refuses to run."""

from collections.abc import Iterator

from meshplan.spec.columns import INTERLEAVED
from meshplan.trainers import base


def rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    model, workload, chip, layouts = jobs.model, jobs.workload, jobs.chip, jobs.layout
    tp, pp = layouts.tp, layouts.pp
    if model.mla is None:
        groups = model.kv_heads
        yield (groups % tp == 0) | (tp % groups == 0), f"tp to divide, or be a multiple of, kv_heads {groups}"
    yield from base.even_splits(model, workload, layouts)
    yield from base.sequence_splits(workload, layouts)
    yield from base.overlapped_tp(chip, layouts)

    yield (pp == 1) | base.scheduled(layouts, "1f1b", "interleaved"), "the 1f1b or interleaved schedule"
    plain = (pp == 1) | (layouts.schedule != INTERLEAVED)
    yield plain | (layouts.vpp > 1), "vpp of 2 or more for the interleaved schedule"
    yield (
        (layouts.vpp == 1) | (base.microbatches(workload, layouts) % pp == 0),
        "the number of microbatches to be a multiple of pp for the interleaved schedule",
    )
    yield from base.filled_chunks(model, layouts)
    yield (layouts.zero < 2) | (pp == 1), "zero 0 or 1 in a pipeline: its FSDP has no pipeline support"

    if linear := model.linear_attention:
        yield (
            linear.key_heads % (tp * layouts.cp) == 0,
            f"tp × cp to divide the {linear.key_heads} linear key heads",
        )
    if "expert_bias" in model.traits:
        yield layouts.etp == 1, "etp 1 for experts with biases"
    if model.moe:
        yield (tp == 1) | layouts.sp, "sequence parallelism (sp) when a model with experts uses tp"
        yield (
            (layouts.zero == 0) | (layouts.shard * layouts.cp * tp % (layouts.ep * layouts.etp) == 0),
            "ep × etp to divide shard × cp × tp",
        )
