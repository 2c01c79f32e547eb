"""Attention, the loss, fused operators and CUDA graphs: the rules, the flags, and how the flags read.

Citations are files of megatron-core 0.19.2, and of Transformer Engine (TE) 2.21.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from meshplan.spec.columns import FULL, Array
from meshplan.trainers.base import Candidates, Rule
from meshplan.trainers.megatron import chips

if TYPE_CHECKING:
    from meshplan.launch_files.options import Options, Settings
    from meshplan.spec.job import Job
    from meshplan.spec.model import Model

_BACKENDS = {"naive": "unfused", "flash2": "flash", "flash3": "fused"}
_EXCHANGES = {"ring": "p2p", "all-gather": "all_gather", "all-to-all": "a2a"}
DOCUMENTS = "--dataloader-inter-document-masking"
_GRAPHS, _GRAPHED, _OLD_GRAPHED = "--cuda-graph-impl", "--cuda-graph-modules", "--cuda-graph-scope"
_GRAPH_KINDS = {"none": "none", "local": "partial", "transformer_engine": "partial", "full_iteration": "full"}
# Dropless experts in buffers of a fixed size. A step that overflows is run again: moe/paged_stash.py.
_FIXED_BUFFERS: dict[str, Any] = {
    "--moe-expert-rank-capacity-factor": 1.5,
    "--moe-paged-stash": True,
    "--use-transformer-engine-op-fuser": True,
    "--moe-mlp-glu-interleave-size": 32,
    "NVTE_CUTEDSL_FUSED_GROUPED_MLP": 1,
}


def rules(jobs: Candidates) -> Iterator[Rule]:
    recipe = jobs.recipe
    # core/models/common/language_module/language_module.py takes whole logits, split over tp.
    yield ~recipe.has("loss", "chunked"), "the plain or fused loss"
    yield (jobs.layout.tp == 1) | recipe.loss_parallel, "loss_parallel on"
    yield from _attention_rules(jobs)
    yield from _graph_rules(jobs)


def _attention_rules(jobs: Candidates) -> Iterator[Rule]:
    """TE, attention/dot_product_attention/: get_attention_backend in utils.py, and context_parallel.py."""
    model, layout, recipe, kernel = jobs.model, jobs.layout, jobs.recipe, jobs.stack.attention
    alone, sinks = layout.cp == 1, "sinks" in model.traits
    has_fused = jobs.workload.precision != "fp32" and chips.capability(jobs.chip) >= chips.AMPERE
    if kernel in ("flash2", "flash3"):
        yield np.asarray(has_fused), f"16-bit activations on Ampere or later for {kernel} attention"
    if kernel == "naive" or not has_fused:
        yield alone, "a fused attention kernel for cp, which takes 16-bit activations on Ampere or later"
    swaps = recipe.has("cp_exchange", "all-to-all")
    if sinks:
        yield np.asarray(kernel != "flash2"), "another kernel than flash2 for attention sinks"
        yield alone | swaps, "cp_exchange all-to-all for attention sinks"
    if "W" in model.mixer_pattern and (model.window or 0) < jobs.workload.seq_len:
        yield alone | ~recipe.has("cp_exchange", "ring"), "another cp_exchange than ring for sliding windows"
    heads = model.heads if model.mla else model.kv_heads
    yield (
        alone | ~swaps | (heads % (layout.tp * layout.cp) == 0),
        f"tp × cp to divide the {heads} key-value heads for cp_exchange all-to-all",
    )


def _graph_rules(jobs: Candidates) -> Iterator[Rule]:
    """core/transformer/transformer_config.py, cuda_graph_impl."""
    layout, recipe = jobs.layout, jobs.recipe
    partial, full = recipe.has("cuda_graphs", "partial"), recipe.has("cuda_graphs", "full")
    if jobs.workload.document_len:  # core/transformer/transformer_layer.py
        yield ~(partial | full), "cuda_graphs none for packed documents, whose number varies"
    yield ~partial | (layout.recompute != FULL), "no full recomputation for partial cuda_graphs"
    # Recorded layers need their weights at fixed addresses: core/distributed/fsdp/mcore_fsdp_adapter.py.
    yield ~partial | (layout.zero < 2), "zero 0 or 1 for partial cuda_graphs"
    if jobs.model.moe:
        yield (
            ~full | (recipe.capacity_factor > 0) | _fixes_buffers(jobs),
            "a capacity_factor for full cuda_graphs, or else hybridep with grouped mxfp8 experts and etp 1",
        )


def _fixes_buffers(jobs: Candidates) -> Array:
    """core/transformer/moe/experts.py, _is_fused_impl_supported."""
    recipe = jobs.recipe
    fusable = jobs.workload.precision == "mxfp8" and jobs.model.gated
    return np.asarray(
        recipe.has("dispatcher", "hybridep")
        & recipe.has("expert_kernels", "grouped")
        & (jobs.layout.etp == 1)
        & fusable
    )


def attention_settings(job: Job) -> Settings:
    return {
        "--attention-backend": _BACKENDS.get(job.stack.attention or ""),
        "--flash-attention-version": job.stack.attention == "flash2" and 2,
        DOCUMENTS: job.workload.document_len is not None,
        # Without this, each sample comes with a mask of seq_len² bytes, which no kernel here reads.
        "--no-create-attention-mask-in-dataloader": True,
    }


def exchange_settings(job: Job) -> Settings:
    return {"--cp-comm-type": job.layout.cp > 1 and _EXCHANGES[job.recipe.cp_exchange or "ring"]}


def loss_settings(job: Job) -> Settings:
    return {"--cross-entropy-loss-fusion": job.recipe.loss == "fused"}


def _gating_flag(model: Model) -> str:
    return "--no-bias-swiglu-fusion" if model.gated else "--no-bias-gelu-fusion"


def fusion_settings(job: Job) -> Settings:
    fused, model = bool(job.recipe.fused_kernels), job.model
    return {
        _gating_flag(model): not fused,
        "--no-rope-fusion": not fused or model.sparse is not None,  # transformer_config.py, for dsa
        "--no-bias-dropout-fusion": "expert_bias" in model.traits,  # core/transformer/moe/experts.py
        **dict.fromkeys(("--moe-permute-fusion", "--moe-router-fusion"), fused and model.moe is not None),
    }


def _graphed_modules(job: Job) -> tuple[str, ...]:
    """The modules with fixed shapes, except those that transformer_config.py refuses with this recipe."""
    model, recipe = job.model, job.recipe
    routers = model.moe is not None and "moe" not in (recipe.recompute_modules or ())
    return (
        *["mamba"] * bool(model.mamba),
        "attn",
        *["mlp"] * (model.moe is None),
        *["moe_router"] * routers,
        *["moe_preprocess"] * (routers and not recipe.capacity_factor and recipe.dispatcher != "allgather"),
    )


def graph_settings(job: Job) -> Settings:
    kind = job.recipe.cuda_graphs
    settings: Settings = {
        _GRAPHS: {"partial": "transformer_engine", "full": "full_iteration"}.get(kind or ""),
        _GRAPHED: kind == "partial" and _graphed_modules(job),
        **dict.fromkeys((_OLD_GRAPHED, "--enable-cuda-graph", "--external-cuda-graph")),
    }
    if kind != "none":  # training/arguments.py asks for it beside expandable segments
        settings["NCCL_GRAPH_REGISTER"] = 0
    if kind == "full":
        settings["--no-check-for-nan-in-loss-and-grad"] = True
        if job.model.moe and not job.recipe.capacity_factor:
            settings |= _FIXED_BUFFERS
    return settings


def read_attention(options: Options) -> str | None:
    kernels = dict.fromkeys(("auto", "flash")) | {"fused": "flash3", "unfused": "naive", "local": "naive"}
    kernel = options.choice("--attention-backend", kernels)
    flash = [options.present(f"--use-flash-attn{ending}") for ending in ("", "-v2", "-triton", "-builder")]
    if options.present("--use-flash-attn-v1"):
        return "flash1"
    if options.text("--transformer-impl") == "local" and not any(flash):  # its own attention keeps the scores
        return "naive"
    return "flash2" if options.whole("--flash-attention-version") == 2 else kernel


def read_exchange(options: Options, cp: int) -> str | None:
    """A different kind for each layer, or a2a+p2p, is not modelled. It is left unread, and so reported."""
    exchanges = {name: key for key, name in _EXCHANGES.items()} | {"allgather": "all-gather"}
    kinds = set(options.values.get("cp-comm-type") or ["p2p"])
    if cp == 1 or (len(kinds) == 1 and kinds <= set(exchanges)):
        options.accept("--cp-comm-type")
    return None if cp == 1 else exchanges.get(min(kinds), "ring")


def read_loss(options: Options) -> str:
    options.accept("--cross-entropy-fusion-impl")
    return "fused" if options.present("--cross-entropy-loss-fusion") else "plain"


def read_fusion(options: Options, model: Model) -> bool:
    """The fusion of SwiGLU or GELU decides, as it is the one that changes what a layer stores."""
    fused = not options.present(_gating_flag(model))
    options.accept("--no-bias-swiglu-fusion", "--no-bias-gelu-fusion")
    options.accept(*(("--moe-permute-fusion", "--moe-router-fusion") if fused else ("--no-rope-fusion",)))
    if model.sparse:
        options.accept("--no-rope-fusion")
    if "expert_bias" in model.traits:
        options.accept("--no-bias-dropout-fusion")
    return fused


def read_graphs(options: Options) -> str:
    older = [options.present(flag) for flag in ("--enable-cuda-graph", "--external-cuda-graph")]
    kind = options.choice(_GRAPHS, _GRAPH_KINDS) or ("partial" if any(older) else "none")
    if "full_iteration" in options.words(_GRAPHED) + options.words(_OLD_GRAPHED) and kind != "none":
        kind = "full"
    if kind == "full":
        options.accept(*_FIXED_BUFFERS)
    return kind
