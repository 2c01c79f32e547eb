"""What MaxText refuses to run."""

from collections.abc import Iterator

import numpy as np

from meshplan.spec.columns import GPIPE, Array, Layouts
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Workload
from meshplan.spec.model import Model
from meshplan.trainers import base

_ATTENTION_BLOCK = 128


def devices_per_chip(chip: Hardware) -> int:
    """JAX sees a TPU v7 as two devices. The fsdp axis takes both."""
    return 2 if chip.name == "tpu-v7" else 1


def per_device_batch(workload: Workload, layouts: Layouts) -> Array:
    """Sequences of one pass over the chip count. A pipeline takes all its microbatches in one pass."""
    sequences = np.where(layouts.pp > 1, workload.global_batch // layouts.dp, layouts.micro_batch)
    return np.asarray(sequences / (layouts.tp * layouts.cp * layouts.pp))


def rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    model, workload, chip, layouts = jobs.model, jobs.workload, jobs.chip, jobs.layout
    tp, cp, zero, seq_len = layouts.tp, layouts.cp, layouts.zero, workload.seq_len
    yield (
        (zero == 3) | ((zero == 0) & (cp * layouts.ep == 1)),
        "zero 3 (or 0 without cp and ep): its fsdp axis shards the weights too",
    )
    cores = devices_per_chip(chip)
    yield (
        (zero == 0) | (model.hidden % (layouts.shard * cp * cores) == 0),
        f"shard × cp to divide {'half of ' * (cores > 1)}hidden {model.hidden}",
    )
    if cores > 1:
        yield layouts.micro_batch % cores == 0, "an even micro_batch: a TPU v7 chip is two devices"
    yield from base.whole_kv_heads(model, layouts)
    yield from base.even_splits(model, workload, layouts)
    yield (model.vocab % tp == 0) & (model.hidden % tp == 0), f"tp to divide vocab {model.vocab} and hidden"
    yield (tp == 1) | layouts.sp, "sp with tp: its tensor axis always shards the activations"
    yield base.no_tp_overlap(layouts)
    yield (
        (cp == 1) | (seq_len % (_ATTENTION_BLOCK * cp) == 0),
        f"{_ATTENTION_BLOCK} × cp to divide seq_len {seq_len}",
    )
    if model.moe:
        yield layouts.etp == tp, "etp = tp"
        yield layouts.shard % layouts.ep == 0, "ep to divide shard"
    yield from _pipeline_rules(model, workload, layouts)
    # MaxText multiplies this fraction out again in floating point, and truncates.
    share, chips = per_device_batch(workload, layouts), layouts.dp * tp * cp * layouts.pp
    yield (
        (share / cores * seq_len % 1 == 0) & (share * chips % 1 == 0),
        "a whole number of tokens for each chip in a pass",
    )


def _pipeline_rules(model: Model, workload: Workload, layouts: Layouts) -> Iterator[base.Rule]:
    pp = layouts.pp
    if model.moe and model.moe.dense_layers:
        yield pp == 1, "pp 1 for a model with leading dense layers, which it keeps outside its pipeline"
    yield (pp == 1) | (layouts.schedule == GPIPE), "the gpipe schedule"
    yield model.layers % pp == 0, f"pp to divide the {model.layers} layers"
    yield (layouts.first_stage_less == 0) & (layouts.last_stage_less == 0), "even pipeline stages"
    yield base.microbatches(workload, layouts) % pp == 0, "the number of microbatches to be a multiple of pp"
