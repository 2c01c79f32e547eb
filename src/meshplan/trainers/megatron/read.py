"""Megatron-LM's flags as a job."""

import re
from typing import Any

from meshplan.launch_files.config_format import Invocation, Reading, batch_of, data_parallel
from meshplan.launch_files.options import Options, Settings
from meshplan.spec.job import Job
from meshplan.spec.model import Model
from meshplan.trainers.megatron import activations, experts, kernels, numerics
from meshplan.trainers.megatron.layout import (
    CONNECTIONS,
    COPIES,
    DEGREES,
    ETP,
    layout_settings,
    read_sharding,
)
from meshplan.trainers.megatron.shape import read_model
from meshplan.trainers.megatron.stages import read_split, stages_of
from meshplan.trainers.megatron.write import SWITCH_SETTINGS, merged


def _read_switches(
    options: Options, model: Model, precision: str, cp: int, notes: list[str]
) -> dict[str, Any]:
    offloads = {
        "optimizer": numerics.read_offload(options),
        "activations": activations.read_offload(options, model.layers),
    }
    return {
        "fp8_weights": numerics.read_weights(options, precision),
        "offload": tuple(name for name, offloaded in offloads.items() if offloaded),
        "loss": kernels.read_loss(options),
        "fused_kernels": kernels.read_fusion(options, model),
        "cp_exchange": kernels.read_exchange(options, cp),
        "cuda_graphs": kernels.read_graphs(options),
        **(experts.read(options, notes) if model.moe else {}),
    }


def _note_assumptions(options: Options, model: Model, notes: list[str]) -> None:
    wanted: Settings = {"--transformer-impl": "transformer_engine"}
    for flag in ("--attention-dropout", "--hidden-dropout"):
        wanted[flag] = options.peek(flag) if re.fullmatch(r"0*\.?0*", options.peek(flag) or "-") else 0.0
    if lacking := [f"{each.option} {each.new}" for each in options.changes_to(wanted)]:
        notes.append(f"The estimate assumes flags that the script lacks: {', '.join(lacking)}.")
    options.accept(*wanted)


def read(call: Invocation) -> Reading:
    defaults = dict.fromkeys((*DEGREES.values(), COPIES), 1) | {"--transformer-impl": "transformer_engine"}
    options, given, notes = Options(defaults), call.given, list[str]()
    options.add_flags(call.words[call.program_at() :])
    options.add_document({CONNECTIONS: call.variables.get(CONNECTIONS)})
    stated = read_model(options, given, notes)
    model = given.model or stated
    assert model is not None
    degrees, chips = {name: options.count(flag) for name, flag in DEGREES.items()}, call.chip_count()
    dp = data_parallel(chips, degrees["tp"] * degrees["cp"] * degrees["pp"])
    split = read_split(options, model.layers, degrees["pp"])
    micro_batch = options.count("--micro-batch-size", flag="--micro-batch", given=given.micro_batch)
    sp = options.present("--sequence-parallel") and degrees["tp"] > 1
    recompute, details = activations.read_recompute(
        options, model, max(split), len(split) // degrees["pp"], notes
    )
    layout = {
        **degrees,
        **stages_of(split, degrees["pp"], notes),
        **read_sharding(options, dp),
        "etp": options.whole(ETP) or degrees["tp"],
        "sp": sp,
        "micro_batch": micro_batch,
        "recompute": recompute,
    }
    precision = numerics.read_precision(options)
    seq_len = options.count("--seq-length", flag="--seq-len", given=given.seq_len)
    workload = {
        "seq_len": seq_len,
        "global_batch": batch_of(options, "--global-batch-size", given, dp * micro_batch),
        "precision": precision,
        "document_len": seq_len if options.present(kernels.DOCUMENTS) else None,
    }
    precision = given.precision or precision
    recipe = {
        **numerics.read_optimizer(options),
        **numerics.read_gradients(options, precision, layout["zero"]),
        **_read_switches(options, model, precision, degrees["cp"], notes),
        **(details if given.recompute in (None, recompute) else {}),
    }
    options.accept("--overlap-param-gather")
    stack = {
        "attention": kernels.read_attention(options),
        "tp_overlap": options.present("--tp-comm-overlap") and sp,
        "dp_overlap": options.present("--overlap-grad-reduce"),
    }
    _note_assumptions(options, model, notes)
    return Reading(stated, {"chips": chips}, workload, layout, stack, options, notes, recipe)


def settings_for(job: Job, options: Options) -> Settings:
    """A switch that the file already has keeps the file's own details."""
    now = _read_switches(options, job.model, job.workload.precision, job.layout.cp, [])
    changed = [key for key in SWITCH_SETTINGS if now.get(key) != getattr(job.recipe, key)]
    parts = [part for key in changed for part in SWITCH_SETTINGS[key]]
    return merged(job, layout_settings, activations.recompute_settings, *parts)
