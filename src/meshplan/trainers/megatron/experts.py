"""How tokens reach their experts: the rules, the flags, and how the flags read.

Citations are files of megatron-core 0.19.2, unless they name DeepEP.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from meshplan.catalog.hardware import RACK_HOST
from meshplan.spec.columns import FULL
from meshplan.trainers.base import Candidates, Rule
from meshplan.trainers.megatron import chips

if TYPE_CHECKING:
    from meshplan.launch_files.options import Options, Settings
    from meshplan.spec.job import Job

_DEEPEP_RANKS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)  # DeepEP, get_dispatch_config
_DEEPEP_NODE = 8  # DeepEP, NUM_MAX_NVL_PEERS
_TYPE, _BACKEND = "--moe-token-dispatcher-type", "--moe-flex-dispatcher-backend"
_TYPES = {"allgather": "allgather", "alltoall": "alltoall", "alltoall_seq": "alltoall", "flex": "flex"}
_BACKENDS = {"deepep": "deepep", "hybridep": "hybridep", "ncclep": "hybridep"}
_CAPACITY, _PADDING = "--moe-expert-capacity-factor", "--moe-pad-expert-input-to-capacity"


def rules(jobs: Candidates) -> Iterator[Rule]:
    layout, recipe = jobs.layout, jobs.recipe
    if "expert_bias" in jobs.model.traits:  # core/transformer/transformer_config.py
        yield layout.etp == 1, "etp 1 for experts with biases"
        if jobs.model.gated:  # core/fusions/fused_bias_swiglu.py
            grouped = recipe.has("expert_kernels", "grouped")
            yield grouped | ~recipe.fused_kernels, "grouped or unfused kernels for gated experts with biases"
    # core/transformer/moe/moe_layer.py
    yield (layout.tp == 1) | layout.sp, "sequence parallelism (sp) when a model with experts uses tp"
    yield (  # core/parallel_state.py
        (layout.zero == 0) | (layout.shard * layout.cp * layout.tp % (layout.ep * layout.etp) == 0),
        "ep × etp to divide shard × cp × tp",
    )
    if chips.capability(jobs.chip) < chips.AMPERE:  # training/arguments.py
        yield recipe.has("expert_kernels", "looped"), "expert_kernels looped before Ampere"
    yield (  # transformer_config.py refuses padding with DeepEP, and the allgather dispatcher has none
        (recipe.capacity_factor == 0) | recipe.has("dispatcher", "alltoall", "hybridep"),
        "the alltoall or hybridep dispatcher for a capacity_factor",
    )
    yield from _dispatcher_rules(jobs)
    yield from _overlap_rules(jobs)


def _dispatcher_rules(jobs: Candidates) -> Iterator[Rule]:
    chip, recipe, ranks = jobs.chip, jobs.recipe, jobs.layout.ep * jobs.layout.etp
    fused, deepep = recipe.has("dispatcher", "deepep", "hybridep"), recipe.has("dispatcher", "deepep")
    if not chips.has_nvlink(chip) or jobs.workload.precision in ("fp16", "fp32"):  # DeepEP's README
        yield ~fused, "NVLink and bf16 activations for deepep and hybridep"
        return
    yield ~fused | (ranks > 1), "ep × etp above 1 for deepep and hybridep"  # moe/token_dispatcher.py
    yield (
        ~deepep | np.isin(ranks, _DEEPEP_RANKS),
        f"ep × etp of {', '.join(map(str, _DEEPEP_RANKS))} for deepep",
    )
    # DeepEP joins hosts of eight GPUs, with kernels that Ampere lacks. HybridEP has only such kernels.
    hopper = chips.capability(chip) >= chips.HOPPER
    host = chip.scale_up_domain if chip.scale_up_domain <= _DEEPEP_NODE else RACK_HOST
    if not (hopper and host == _DEEPEP_NODE):
        yield ~deepep | (ranks <= host), f"ep × etp of at most {host} for deepep on this chip"
    if not hopper:
        yield ~recipe.has("dispatcher", "hybridep"), "Hopper or later for hybridep"


def _overlap_rules(jobs: Candidates) -> Iterator[Rule]:
    """core/transformer/transformer_config.py, overlap_moe_expert_parallel_comm."""
    model, layout, recipe, off = jobs.model, jobs.layout, jobs.recipe, ~jobs.recipe.ep_overlap
    if jobs.workload.precision == "fp32" or model.mtp_layers > 1:
        yield off, "16-bit activations and at most one multi-token-prediction layer for ep_overlap"
    if model.mamba:  # only core/models/gpt has build_schedule_plan
        yield off, "a model without Mamba layers for ep_overlap"
    yield off | (layout.ep > 1), "ep above 1 for ep_overlap"
    yield off | (layout.pp == 1) | (layout.vpp > 1), "the interleaved schedule for ep_overlap in a pipeline"
    yield off | ~recipe.has("dispatcher", "allgather"), "another dispatcher than allgather for ep_overlap"
    yield (
        off | ((layout.recompute != FULL) & ~recipe.has("recompute_modules", "moe")),
        "no recomputation of whole layers or of moe for ep_overlap",
    )


def libraries(job: Job) -> list[str]:
    return {"deepep": ["DeepEP"], "hybridep": ["DeepEP's hybrid-ep branch"]}.get(
        job.recipe.dispatcher or "", []
    )


def dispatcher_settings(job: Job) -> Settings:
    name = job.recipe.dispatcher
    if name in _BACKENDS:
        return {_TYPE: "flex", _BACKEND: name, "--moe-router-dtype": "fp32"}
    return {_TYPE: name, _BACKEND: None, "--moe-enable-deepep": None}


def kernel_settings(job: Job) -> Settings:
    return {"--moe-grouped-gemm": job.recipe.expert_kernels == "grouped"}


def overlap_settings(job: Job) -> Settings:
    overlap = bool(job.recipe.ep_overlap)
    # training/arguments.py: a CUDA graph of attention cannot delay the gradients of biases.
    delays = overlap and job.layout.zero < 2 and not {"qkv_bias", "out_bias"} & set(job.model.traits)
    flags: Settings = {"--overlap-moe-expert-parallel-comm": overlap, "--delay-wgrad-compute": delays}
    return flags | ({"--moe-shared-expert-overlap": None} if overlap else {})


def routing_settings(job: Job) -> Settings:
    """Megatron's own coefficient is 0, and then nothing evens out the experts' loads."""
    recipe = job.recipe
    return {
        "--moe-router-load-balancing-type": "aux_loss",
        "--moe-aux-loss-coeff": 0.01,
        "--moe-router-force-load-balancing": recipe.routing == "balanced",
        _CAPACITY: recipe.capacity_factor,
        _PADDING: recipe.capacity_factor is not None,
    }


def read(options: Options, notes: list[str]) -> dict[str, Any]:
    dispatcher = options.choice(_TYPE, _TYPES) or "allgather"
    backend, older = options.choice(_BACKEND, _BACKENDS), options.present("--moe-enable-deepep")
    if dispatcher == "flex":
        dispatcher = "deepep" if older or not backend else backend
        if options.peek(_BACKEND) == "ncclep":
            notes.append("Its ncclep dispatcher is priced as hybridep, the nearest in kind.")
    # Without padding, how many tokens a capacity drops depends on the data. It is left unread, and reported.
    capacity = options.present(_PADDING) and options.has(_CAPACITY) and options.amount(_CAPACITY)
    forced = options.present("--moe-router-force-load-balancing")
    if not (forced or _balances(options)):
        notes.append(
            "Nothing evens out its experts' loads, so the fullest rank may need more than is priced. "
            "Add --moe-aux-loss-coeff 0.01."
        )
    options.accept("--delay-wgrad-compute")
    overlaps = [options.present(f) for f in ("--overlap-moe-expert-parallel-comm", "--combined-1f1b")]
    return {
        "dispatcher": dispatcher,
        "expert_kernels": "grouped" if options.present("--moe-grouped-gemm") else "looped",
        "ep_overlap": any(overlaps),
        "routing": "balanced" if forced else "learned",
        "capacity_factor": capacity if capacity > 0 else None,
    }


def _balances(options: Options) -> bool:
    kind = options.peek("--moe-router-load-balancing-type") or "aux_loss"
    weighed = (options.peek("--moe-aux-loss-coeff") or "").strip("0.") != ""
    by_bias = options.has("--moe-router-enable-expert-bias")
    return by_bias or (weighed if "aux_loss" in kind else kind != "none")
