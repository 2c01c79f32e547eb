"""The layouts that torchtitan can run. Paths are in its source."""

from collections.abc import Iterator

import numpy as np

from meshplan.spec.columns import DUALPIPE, NO_RECOMPUTE, ONE_F_ONE_B, Array, Layouts
from meshplan.spec.job import Stack, Workload
from meshplan.spec.model import Model
from meshplan.trainers import base
from meshplan.trainers.torchtitan.recipe_rules import is_current, recipe_rules

_MASK_BLOCK = 128  # FlexAttention shards its mask in whole blocks


def rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    model, workload, chip, layouts = jobs.model, jobs.workload, jobs.chip, jobs.layout
    tp, cp, ep, seq_len = layouts.tp, layouts.cp, layouts.ep, workload.seq_len
    yield (
        (layouts.zero >= 2) | ((layouts.zero == 0) & (cp == 1)),
        "zero 2 or 3 (or 0 without cp): FSDP2 shards weights, gradients and optimizer state together",
    )
    yield from base.whole_kv_heads(model, layouts)
    yield from base.even_splits(model, workload, layouts)
    yield from base.sequence_splits(workload, layouts)
    yield (cp == 1) | (seq_len % (_MASK_BLOCK * cp) == 0), f"{_MASK_BLOCK} × cp to divide seq_len {seq_len}"
    yield (
        np.logical_not(layouts.sp) | (cp == 1) | (seq_len % (2 * cp * tp) == 0),
        f"2 × cp × tp to divide seq_len {seq_len}",
    )
    yield from base.overlapped_tp(chip, layouts)
    yield from _pipeline_rules(model, workload, layouts)
    yield from _compiler_rules(jobs.stack, layouts)
    yield from _block_rules(model, jobs.stack, layouts)
    if model.moe:  # distributed/parallel_dims.py
        split_both_ways = (layouts.etp == tp) & (not is_current(jobs))
        yield (
            (layouts.etp == np.where(ep > 1, 1, tp)) | split_both_ways,
            "etp 1 with expert parallelism, and etp = tp without",
        )
        yield layouts.shard * cp * tp % (ep * layouts.etp) == 0, "ep to divide shard × cp × tp"
        yield (layouts.zero > 0) | (ep == 1), "zero 2 or 3 with expert parallelism"
    yield from recipe_rules(jobs)


def _block_rules(model: Model, stack: Stack, layouts: Layouts) -> Iterator[base.Rule]:
    tp, linear = layouts.tp, model.linear_attention
    if model.mtp_layers:  # models/deepseek_v3/mtp.py
        yield layouts.cp == 1, "cp 1 for a model with multi-token prediction"
    if linear:  # models/qwen3_5. Blocks are compiled whole, and the kernel refuses to be traced.
        yield layouts.cp == 1, "cp 1 for linear attention"
        yield np.gcd(linear.heads, linear.key_heads) % tp == 0, "tp to divide the heads of linear attention"
        yield layouts.sp | (tp == 1), "sequence parallelism (sp) for linear attention"
        yield np.array(not stack.compile), "compile off for linear attention"
    # No model's sharding.py says how to split these.
    unsplit = {
        "multi-token prediction without latent attention": model.mtp_layers and not model.mla,
        "a norm over all heads": "full_qk_norm" in model.traits,
        "a gated shared expert": "shared_expert_gate" in model.traits and not linear,
    }
    yield from ((tp == 1, f"tp 1 for {part}") for part, present in unsplit.items() if present)


def _pipeline_rules(model: Model, workload: Workload, layouts: Layouts) -> Iterator[base.Rule]:
    pp, microbatches = layouts.pp, base.microbatches(workload, layouts)
    if model.tied or model.mtp_layers:
        yield (
            pp == 1,
            f"pp 1 for a model with {'tied embeddings' if model.tied else 'multi-token prediction'}",
        )
    yield from base.filled_chunks(model, layouts)
    first, last = layouts.first_stage_less, layouts.last_stage_less
    each, spare = np.divmod(model.layers + first + last, pp * layouts.vpp)
    yield (
        (layouts.cp == 1) | ((each + (spare > 0) > first) & (each > last)),
        "a layer in every chunk under cp",
    )
    yield (
        _whole_backward(layouts) | (layouts.recompute == NO_RECOMPUTE),
        "recompute none for the zero-bubble, zbv and dualpipe schedules",
    )
    unlooped = (pp == 1) | ~base.scheduled(layouts, "interleaved", "zero-bubble")
    yield unlooped | (layouts.vpp > 1), "vpp of 2 or more for the interleaved and zero-bubble schedules"
    yield (
        unlooped | (microbatches % np.maximum(microbatches // pp, 1) == 0),
        "microbatches that fall into equal rounds, such as a multiple of pp",
    )
    yield (
        (pp == 1) | ~np.isin(layouts.schedule, (ONE_F_ONE_B, DUALPIPE)) | (microbatches >= pp * layouts.vpp),
        "at least as many microbatches as chunks (pp × vpp) for the 1f1b and dualpipe schedules",
    )


def _whole_backward(layouts: Layouts) -> Array:
    """True for schedules that run the backward pass in one piece. The zero-bubble family splits it."""
    return np.asarray((layouts.pp == 1) | base.scheduled(layouts, "gpipe", "1f1b", "interleaved"))


def _compiler_rules(stack: Stack, layouts: Layouts) -> Iterator[base.Rule]:
    if stack.compile:
        yield _whole_backward(layouts), "compile off for the zero-bubble, zbv and dualpipe schedules"
    else:
        yield base.no_tp_overlap(layouts)[0], "compile on for tp_overlap"
