"""The recipes that torchtitan can run. Paths are in its source.

A job of an earlier year is held to the switches of that year's releases, which read TOML files.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from meshplan.spec.columns import DUALPIPE, Array
from meshplan.spec.model import MoE
from meshplan.spec.precision import NUMBER_FORMATS
from meshplan.trainers import base
from meshplan.trainers.torchtitan.attention import backend_for, is_hopper_or_later, needs_flex

PYTHON_CONFIGS_SINCE = 2026
LOSS_CHUNKS = 8  # components/loss.py, ChunkedLossWrapper


def recipe_rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    recipe = jobs.recipe
    yield from _state_rules(jobs)
    yield from _precision_rules(jobs)
    yield from _attention_rules(jobs)
    if jobs.model.moe:
        yield from _expert_rules(jobs, jobs.model.moe)
    yield recipe.lora_rank == 0, "no lora"
    yield recipe.recompute_modules == 0, "no recompute_modules: selective recomputation has its own policy"
    yield recipe.fused_kernels == jobs.stack.compile, "fused_kernels with compile, and not without"
    yield ~recipe.has("cuda_graphs", "partial"), "cuda_graphs none or full"
    yield from _current_rules(jobs) if is_current(jobs) else _earlier_rules(jobs)


def is_current(jobs: base.Candidates) -> bool:
    return jobs.stack.year >= PYTHON_CONFIGS_SINCE


def _state_rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    """config/configs.py, TrainingConfig: one dtype for weights, gradients and state, and fp32 reductions."""
    recipe, layout = jobs.recipe, jobs.layout
    master = recipe.has("master_weights", "fp32")
    yield recipe.has("optimizer", "adamw"), "optimizer adamw"
    yield ~recipe.has("optimizer_state", "8bit"), "optimizer_state fp32 or bf16"
    yield (
        master == recipe.has("gradients", "fp32"),
        "gradients fp32 with master_weights fp32, and bf16 with master_weights none",
    )
    yield master | recipe.has("optimizer_state", "bf16"), "optimizer_state bf16 with master_weights none"
    yield recipe.has("gradient_traffic", "fp32") | (jobs.chips == 1), "gradient_traffic fp32"
    if jobs.workload.precision == "fp32":
        yield master, "master_weights fp32 for precision fp32"
    # trainer.py, train_step; torch/distributed/pipelining/stage.py
    no_effect = (
        (layout.zero < 2) | (layout.dp * layout.cp == 1) | (base.microbatches(jobs.workload, layout) == 1)
    )
    yield (
        no_effect | np.logical_not(recipe.reduce_each_microbatch) | (layout.pp == 1),
        "reduce_each_microbatch off with a pipeline",
    )
    yield (
        no_effect | recipe.reduce_each_microbatch | (layout.pp > 1) | (layout.shard * layout.cp == 1),
        "reduce_each_microbatch on without a pipeline: it reduces gradients after every microbatch",
    )
    # distributed/fsdp.py, CPUOffloadPolicy
    together = recipe.has("offload", "optimizer") == recipe.has("offload", "weights")
    yield together & ~recipe.has("offload", "activations"), "offload of both optimizer and weights, or none"
    yield (layout.zero != 2) | (layout.pp > 1) | ~recipe.has("offload", "weights"), base.OFFLOAD_NEEDS_ZERO_3


def _precision_rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    """components/quantization"""
    model, precision, tp = jobs.model, jobs.workload.precision, jobs.layout.tp
    if model.moe:  # models/common/moe.py casts to bf16, and there is no NVFP4 converter for experts
        yield np.array(precision not in ("fp32", "nvfp4")), "precision bf16, fp8 or mxfp8 for experts"
    if not NUMBER_FORMATS[precision].quantised:
        return
    yield np.logical_not(jobs.recipe.fp8_attention), "fp8_attention off"
    if "out_bias" in model.traits:
        yield tp == 1, f"tp 1 for {precision} with an output bias, which its converter adds on every rank"
    if precision == "fp8":
        return
    yield np.array(jobs.chip.vendor == "nvidia"), f"an NVIDIA GPU for {precision}"
    if precision == "nvfp4":  # its own configurations shard it only with the spmd_types backend
        yield tp == 1, "tp 1 for nvfp4"
    unit = 128 if precision == "nvfp4" else 32
    for name, width in _quantised_widths(jobs).items():
        yield width % unit == 0, f"each rank's {name} width to be a multiple of {unit} for {precision}"
    tokens = jobs.layout.micro_batch * jobs.workload.seq_len // jobs.layout.cp
    yield tokens % unit == 0, f"a microbatch's tokens to be a multiple of {unit} for {precision}"


def _quantised_widths(jobs: base.Candidates) -> dict[str, Array]:
    model, layout = jobs.model, jobs.layout
    widths = {"hidden": np.array(model.hidden)}
    if mla := model.mla:
        widths["latent"] = np.gcd(mla.q_rank, mla.kv_rank + mla.rope_dim)
        widths["attention"] = model.heads // layout.tp * np.gcd(mla.nope_dim + mla.rope_dim, mla.v_dim)
    else:
        widths["attention"] = np.gcd(model.heads, 2 * model.kv_heads) * model.head_dim // layout.tp
    if "D" in model.feed_forward_pattern:
        widths["ffn"] = model.ffn // layout.tp
    if moe := model.moe:
        widths |= {"expert_ffn": moe.expert_ffn // layout.etp, "shared_ffn": moe.shared_ffn // layout.tp}
    return widths


def _attention_rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    model, workload, kernel = jobs.model, jobs.workload, jobs.stack.attention
    if kernel and is_current(jobs):
        yield np.array(bool(backend_for(kernel, model, workload))), f"attention flash2 here, not {kernel}"
        if kernel == "flash3":
            yield np.array(is_hopper_or_later(jobs.chip)), "a Hopper or Blackwell GPU for attention flash3"
    # distributed/context_parallel/api.py: FlexAttention gathers keys and values, and torch's kernels can
    # also pass them round a ring.
    alone = jobs.layout.cp == 1
    if kernel == "naive" or (kernel is None and not jobs.chip.bf16_flops):
        yield alone, "cp 1 for naive attention"
    yield alone | ~jobs.recipe.has("cp_exchange", "all-to-all"), "cp_exchange all-gather or ring"
    if needs_flex(model, workload) or model.mla or workload.precision == "fp32":
        yield (
            alone | jobs.recipe.has("cp_exchange", "all-gather"),
            "cp_exchange all-gather with documents, windows, sinks, latent attention or fp32",
        )


def _expert_rules(jobs: base.Candidates, moe: MoE) -> Iterator[base.Rule]:
    """models/common/token_dispatcher.py"""
    recipe, layout, plain = jobs.recipe, jobs.layout, jobs.recipe.has("dispatcher", "alltoall")
    yield ~recipe.has("dispatcher", "allgather"), "dispatcher alltoall, deepep or hybridep"
    yield plain | (layout.ep > 1), "ep above 1 for deepep and hybridep"
    yield (
        plain | (is_hopper_or_later(jobs.chip) and jobs.chip.fabric == "switch"),
        "Hopper or Blackwell GPUs on NVLink for deepep and hybridep",
    )
    yield plain | (layout.pp == 1), "pp 1 for deepep and hybridep, whose buffers hold a whole local batch"
    yield (
        plain | (jobs.workload.seq_len % (layout.tp * layout.cp) == 0),
        f"tp × cp to divide seq_len {jobs.workload.seq_len} for deepep and hybridep",
    )
    if jobs.stack.compile:  # distributed/deepep/deepep.py registers no shapes for the compiler to trace
        yield ~recipe.has("dispatcher", "deepep"), "compile off for deepep"
    if NUMBER_FORMATS[jobs.workload.precision].quantised:  # components/quantization/utils.py
        yield ~recipe.has("dispatcher", "deepep"), f"alltoall or hybridep for {jobs.workload.precision}"
    dropless = recipe.capacity_factor == 0
    yield dropless | recipe.has("dispatcher", "hybridep"), "dispatcher hybridep for a capacity_factor"
    yield (
        recipe.capacity_factor <= largest_capacity(moe, layout.ep),
        "a capacity_factor no larger than a rank's worst case",
    )


def largest_capacity(moe: MoE, ep: Any) -> Any:
    """The most tokens that can reach a rank, over the mean. HybridEP's own factor is a share of this."""
    return ep * np.minimum(moe.experts // ep, moe.top_k) / moe.top_k


def _current_rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    recipe, layout, seq_len = jobs.recipe, jobs.layout, jobs.workload.seq_len
    yield np.logical_not(recipe.fp8_weights), "fp8_weights off: it scales by rows, after the gather"
    yield recipe.loss_parallel | (layout.tp == 1), "loss_parallel on"
    yield (
        ~recipe.has("loss", "chunked") | (seq_len % (LOSS_CHUNKS * layout.cp) == 0),
        f"{LOSS_CHUNKS} × cp to divide seq_len {seq_len} for loss chunked",
    )
    # trainer.py, _validate_cuda_graphs: nothing in a recorded pass may wait for the host.
    eager = recipe.has("cuda_graphs", "none")
    yield eager | (jobs.chip.vendor == "nvidia"), "an NVIDIA GPU for cuda_graphs"
    yield eager | (layout.pp == 1), "cuda_graphs none with a pipeline"
    yield eager | (recipe.offload == 0), "cuda_graphs none with offload"
    if jobs.model.linear_attention and jobs.workload.document_len:
        yield eager, "cuda_graphs none for linear attention over documents"
    if jobs.model.moe:
        yield recipe.has("expert_kernels", "grouped"), "expert_kernels grouped"
        yield np.logical_not(recipe.ep_overlap), "ep_overlap off"
        # models/common/moe.py then indexes a DTensor with a plain tensor.
        yield (
            recipe.has("routing", "learned") | (layout.tp == 1),
            "tp 1 for routing balanced, with the partial_dtensor backend that exports use",
        )
        yield (
            eager | (layout.ep == 1) | (recipe.capacity_factor > 0),
            "cuda_graphs none with expert parallelism, unless hybridep has a capacity_factor",
        )
        if not is_hopper_or_later(jobs.chip):  # torch._grouped_mm then reads the token counts on the host
            yield eager, "cuda_graphs none for experts on this GPU"


def _earlier_rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    """config/job_config.py of release 0.2.2."""
    recipe, layout, newer = jobs.recipe, jobs.layout, f"year {PYTHON_CONFIGS_SINCE} for"
    yield ~recipe.has("loss", "chunked"), f"{newer} loss chunked"
    yield recipe.has("cuda_graphs", "none"), f"{newer} cuda_graphs"
    yield ~recipe.has("dispatcher", "hybridep"), f"{newer} dispatcher hybridep"
    yield layout.sp | (layout.tp == 1), f"{newer} tp without sequence parallelism"
    yield (
        recipe.has("optimizer_state", "fp32") | recipe.has("master_weights", "none"),
        f"{newer} optimizer_state bf16 with master weights",
    )
    yield np.logical_not(recipe.ep_overlap) | (layout.schedule == DUALPIPE), "dualpipe for ep_overlap"
    layers, some = -(-jobs.model.layers // layout.pp), np.maximum(recipe.recompute_layers, 1)
    yield (
        layers // np.maximum(layers // some, 1) == some,
        f"{newer} recompute_layers other than every second, third or further layer",
    )
