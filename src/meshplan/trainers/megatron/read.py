"""Megatron-LM's flags as a job."""

import re
from typing import Any

from meshplan.launch_files.config_format import Invocation, Reading, batch_of, data_parallel
from meshplan.launch_files.options import Options, Settings
from meshplan.spec.job import Job
from meshplan.spec.model import Model
from meshplan.trainers.megatron import activations, experts, kernels, numerics
from meshplan.trainers.megatron.chips import mi250_die_figures
from meshplan.trainers.megatron.layout import (
    CONNECTIONS,
    COPIES,
    DEGREES,
    ETP,
    layout_settings,
    read_sharding,
)
from meshplan.trainers.megatron.programs import refuse_other_work
from meshplan.trainers.megatron.read_shape import read_model
from meshplan.trainers.megatron.stages import read_split, stages_of
from meshplan.trainers.megatron.translation import Translated, with_current_names
from meshplan.trainers.megatron.write import SWITCH_SETTINGS, merged

# The estimate assumes these flags, so they are never reported.
_ASSUMED = (
    *("--overlap-param-gather", "--manual-gc", "--no-check-for-nan-in-loss-and-grad"),
    *("--no-create-attention-mask-in-dataloader", "--init-model-with-meta-device"),
)
# Megatron-LM dropped these in 2023, before it had overlap or Transformer Engine by default.
_LEGACY_FLAGS = (
    *(activations.OLD_FULL, "--activations-checkpoint-method", "--data-impl", "--DDP-impl"),
    *("--model-parallel-size", "--no-query-key-layer-scaling"),
)
_LATER = re.compile(r"--(context-|expert-|overlap-|tp-comm|use-mcore|transformer-impl|fp8|moe-)")
_COSTLY_MASK = 32768  # tokens, from which the loader's mask takes 1 GiB a sequence


def is_legacy(options: Options) -> bool:
    """Whether the script is for a release from before 2023."""
    return any(map(options.has, _LEGACY_FLAGS)) and not any(
        _LATER.match(f"--{key}") for key in options.values
    )


def options_of(call: Invocation) -> Options:
    options = Options(dict.fromkeys((*DEGREES.values(), COPIES), 1))
    options.add_flags(call.arguments)
    options.add_document({CONNECTIONS: call.variables.get(CONNECTIONS)})
    return options


def read(call: Invocation) -> Reading:
    flags = Translated(options_of(call))
    if is_legacy(flags):
        flags.fill("--transformer-impl", "local")
    return read_flags(call, flags, [])


def read_flags(call: Invocation, flags: Translated, notes: list[str], chips: int | None = None) -> Reading:
    """`chips` is the number that a wrapper's own settings give. It counts if no launcher gives one."""
    given = call.given
    refuse_other_work(call, flags, notes)
    stated = read_model(with_current_names(flags), given, notes)
    model, chips = given.model or stated, call.chip_count(chips)
    assert model is not None
    degrees = {name: flags.whole(flag) or 1 for name, flag in DEGREES.items()}
    dp = data_parallel(chips, degrees["tp"] * degrees["cp"] * degrees["pp"])
    split = read_split(flags, model.layers, degrees["pp"])
    micro_batch = flags.count("--micro-batch-size", flag="--micro-batch", given=given.micro_batch)
    sp = flags.present("--sequence-parallel") and degrees["tp"] > 1
    recompute, details = activations.read_recompute(flags, model, split, degrees["pp"], notes)
    layout = {
        **degrees,
        **stages_of(split, degrees["pp"], notes),
        **read_sharding(flags, dp),
        "etp": flags.whole(ETP) or degrees["tp"],
        "sp": sp,
        "micro_batch": micro_batch,
        "recompute": recompute,
    }
    workload = _read_workload(call, flags, dp * micro_batch, notes)
    precision = given.precision or workload["precision"]
    recipe = {
        **numerics.read_optimizer(flags),
        **numerics.read_gradients(flags, precision, layout["zero"]),
        **_read_switches(flags, model, precision, degrees["cp"], notes),
        **(details if given.recompute in (None, recompute) else {}),
    }
    stack = {
        "attention": kernels.read_attention(flags),
        "tp_overlap": flags.present("--tp-comm-overlap") and sp,
        "dp_overlap": flags.present("--overlap-grad-reduce"),
    }
    _note_assumptions(flags, model, workload["seq_len"], notes)
    cluster: dict[str, Any] = {"chips": chips}
    if die := mi250_die_figures(call.chip):
        cluster["overrides"] = (given.cluster.get("overrides") or {}) | die
        notes.append(f"Each process has one die of an MI250X, so it is priced on {chips} GPUs of 64 GiB.")
    return Reading(stated, cluster, workload, layout, stack, flags.source, notes, recipe)


def _read_workload(call: Invocation, flags: Options, one_pass: int, notes: list[str]) -> dict[str, Any]:
    seq_len = flags.count("--seq-length", flag="--seq-len", given=call.given.seq_len)
    masked = flags.present(kernels.DOCUMENTS)
    if masked and not call.given.document_len:
        notes.append(
            "It masks documents from one another. Pass --document-len, or each is taken to fill a sequence."
        )
    if flags.has("--rampup-batch-size"):
        flags.accept("--rampup-batch-size")
        notes.append("Its batch grows at first. The final one is priced.")
    return {
        "seq_len": seq_len,
        "global_batch": batch_of(flags, "--global-batch-size", call.given, one_pass),
        "precision": numerics.read_precision(flags),
        "document_len": seq_len if masked else None,
    }


def _read_switches(flags: Options, model: Model, precision: str, cp: int, notes: list[str]) -> dict[str, Any]:
    share = activations.read_offload(flags, model.layers)
    offloads = {"optimizer": numerics.read_offload(flags), "activations": share > 0}
    if model.moe is None:
        flags.accept(*(key for key in flags.values if key.startswith("moe-")))
    return {
        "fp8_weights": numerics.read_weights(flags, precision),
        "offload": tuple(name for name, offloaded in offloads.items() if offloaded),
        "offload_share": share if 0 < share < 1 else None,
        "loss": kernels.read_loss(flags),
        "fused_kernels": kernels.read_fusion(flags, model),
        "cp_exchange": kernels.read_exchange(flags, cp),
        "cuda_graphs": kernels.read_graphs(flags),
        **(experts.read(flags, notes) if model.moe else {}),
    }


def _note_assumptions(flags: Options, model: Model, seq_len: int, notes: list[str]) -> None:
    dropouts = ("--attention-dropout", "--hidden-dropout")
    lacking = [f"{flag} 0.0" for flag in dropouts if (flags.peek(flag) or "0.1").strip("0.")]
    wanted = {
        "--moe-permute-fusion": model.moe is not None and kernels.read_fusion(flags, model),
        "--no-create-attention-mask-in-dataloader": seq_len >= _COSTLY_MASK,
    }
    lacking += [flag for flag, matters in wanted.items() if matters and not flags.has(flag)]
    if lacking:
        notes.append(f"The estimate assumes flags that the script lacks: {', '.join(lacking)}.")
    flags.accept(*dropouts, *_ASSUMED)


def current_settings(job: Job, flags: Options) -> Settings:
    """The flags that set the job. A switch that already has the job's value is left as the file has it."""
    now = _read_switches(flags, job.model, job.workload.precision, job.layout.cp, [])
    idle = {"cp_exchange"} if job.layout.cp == 1 else set()
    changed = [key for key in SWITCH_SETTINGS if key not in idle and now.get(key) != getattr(job.recipe, key)]
    parts = [part for key in changed for part in SWITCH_SETTINGS[key]]
    settings = merged(job, layout_settings, activations.recompute_settings, *parts)
    return settings | ({} if flags.has(ETP) or job.layout.etp != job.layout.tp else {ETP: None})


def legacy_settings(job: Job, options: Options) -> Settings:
    """Only flags from before 2023. A job that needs later ones fails to read back, so it is not advised."""
    layout = job.layout
    current = merged(job, layout_settings)
    tp = "--model-parallel-size" if options.has("--model-parallel-size") else DEGREES["tp"]
    settings = {flag: current[flag] for flag in (DEGREES["pp"], "--micro-batch-size", "--global-batch-size")}
    settings |= {
        tp: layout.tp,
        "--num-layers-per-virtual-pipeline-stage": job.model.layers // (layout.pp * layout.vpp)
        if layout.vpp > 1
        else None,
    }
    if options.has(activations.GRANULARITY) or options.has("--sequence-parallel"):  # both came in May 2022
        recompute = merged(job, activations.recompute_settings) | {activations.MODULES: None}
        return settings | recompute | {"--sequence-parallel": current["--sequence-parallel"]}
    full = layout.recompute == "full"
    if options.has("--activations-checkpoint-method"):
        return settings | {"--activations-checkpoint-method": "uniform" if full else None}
    return settings | {activations.OLD_FULL: full or None}


def settings_for(job: Job, options: Options) -> Settings:
    if is_legacy(options):
        return legacy_settings(job, options)
    return current_settings(job, with_current_names(Translated(options)))
