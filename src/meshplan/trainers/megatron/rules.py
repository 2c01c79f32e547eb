"""What Megatron refuses to run. Citations are files of megatron-core 0.19.2."""

from collections.abc import Iterator

import numpy as np

from meshplan.spec.columns import INTERLEAVED
from meshplan.trainers import base
from meshplan.trainers.megatron import activations, experts, kernels, numerics


def rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    model, workload, layouts = jobs.model, jobs.workload, jobs.layout
    yield from _head_rules(jobs)
    yield from base.even_splits(model, workload, layouts)
    yield from base.sequence_splits(workload, layouts)
    yield from base.overlapped_tp(jobs.chip, layouts)
    yield from _pipeline_rules(jobs)
    yield jobs.recipe.sharded_by == 0, "sharded_by left out: it shards with its own code"
    if model.moe:
        yield from experts.rules(jobs)
    if model.sparse and model.mla:
        yield from _sparse_rules(jobs)
    for part in (numerics, activations, kernels):
        yield from part.rules(jobs)


def _head_rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    """core/transformer/transformer_config.py."""
    model, tp, cp = jobs.model, jobs.layout.tp, jobs.layout.cp
    if model.mla is None:
        groups = model.kv_heads
        yield (groups % tp == 0) | (tp % groups == 0), f"tp to divide, or be a multiple of, kv_heads {groups}"
    if linear := model.linear_attention:
        yield linear.key_heads % (tp * cp) == 0, f"tp × cp to divide the {linear.key_heads} linear key heads"
    if mamba := model.mamba:  # core/ssm/mamba_mixer.py and mamba_context_parallel.py
        yield mamba.groups % tp == 0, f"tp to divide the {mamba.groups} Mamba groups"
        yield (
            (mamba.heads % (tp * cp) == 0)
            & ((mamba.groups % (tp * cp) == 0) | (tp * cp % mamba.groups == 0)),
            f"tp × cp to divide the {mamba.heads} Mamba heads, and to fit their {mamba.groups} groups",
        )
    if "full_qk_norm" in model.traits:  # layers.tmpl
        yield from base.whole_kv_heads(model, jobs.layout)


def _sparse_rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    """core/transformer/experimental_attention_variant/dsa.py."""
    layout, mixers = jobs.layout, jobs.model.mixer_pattern
    yield np.asarray(jobs.workload.precision not in ("fp16", "fp32")), "bf16 activations for sparse attention"
    yield (
        (layout.cp == 1) | jobs.recipe.has("cp_exchange", "all-gather"),
        "cp_exchange all-gather for sparse attention",
    )
    if "R" in mixers:
        slots = jobs.model.layers + layout.first_stage_less + layout.last_stage_less
        each, spare = np.divmod(slots, layout.pp * layout.vpp)  # as in spec/stages.py
        whole = np.asarray(True)
        for slot in (layer + layout.first_stage_less for layer, kind in enumerate(mixers) if kind == "R"):
            early = slot <= spare * (each + 1)
            whole = whole & (np.where(early, slot % (each + 1), (slot - spare) % np.maximum(each, 1)) > 0)
        yield whole | (layout.pp == 1), "every pipeline chunk to start with a layer that has an indexer"


def _pipeline_rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    """core/pipeline_parallel/schedules.py."""
    layouts, pp = jobs.layout, jobs.layout.pp
    yield (pp == 1) | base.scheduled(layouts, "1f1b", "interleaved"), "the 1f1b or interleaved schedule"
    plain = (pp == 1) | (layouts.schedule != INTERLEAVED)
    yield plain | (layouts.vpp > 1), "vpp of 2 or more for the interleaved schedule"
    yield (
        (layouts.vpp == 1) | (base.microbatches(jobs.workload, layouts) % pp == 0),
        "the number of microbatches to be a multiple of pp for the interleaved schedule",
    )
    yield from base.filled_chunks(jobs.model, layouts)
    yield (layouts.zero < 2) | (pp == 1), "zero 0 or 1 in a pipeline: its FSDP has no pipeline support"
