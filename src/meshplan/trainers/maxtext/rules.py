"""What MaxText refuses to run. Paths are in its release 0.2.5."""

from collections.abc import Iterator

import numpy as np

from meshplan.catalog.tpu_slices import devices_per_chip
from meshplan.spec.columns import SELECTIVE, Array, Layouts
from meshplan.spec.job import Workload
from meshplan.spec.model import Model
from meshplan.trainers import base
from meshplan.trainers.maxtext.blocks import BLOCKS, block_of

_LANES = 128  # the attention kernel's tiles are multiples of this
LOSS_CHUNKS = 8


def per_device_batch(workload: Workload, layouts: Layouts) -> Array:
    """MaxText's batch size: the sequences in one pass, per chip.

    A pipeline's pass has all its microbatches.
    """
    sequences = np.where(layouts.pp > 1, workload.global_batch // layouts.dp, layouts.micro_batch)
    return np.asarray(sequences / (layouts.tp * layouts.cp * layouts.pp))


def has_dense_mlp(model: Model) -> bool:
    return model.moe is None or bool(model.moe.dense_layers or model.moe.shared_ffn)


def rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    yield from _mesh_rules(jobs)
    yield from _pipeline_rules(jobs)
    yield from _attention_rules(jobs)
    yield from _recompute_rules(jobs)
    yield from _state_rules(jobs)
    yield from _kernel_rules(jobs)
    if jobs.model.moe:
        yield from _expert_rules(jobs)


def _mesh_rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    """JAX cuts an array only into equal parts. configs/base.yml, logical_axis_rules, says which are cut."""
    model, workload, layouts = jobs.model, jobs.workload, jobs.layout
    tp, cp, zero = layouts.tp, layouts.cp, layouts.zero
    yield (
        (zero == 3) | ((zero == 0) & (cp * layouts.ep == 1)),
        "zero 3 (or 0 without cp and ep): its fsdp axis shards the weights too",
    )
    cores = devices_per_chip(jobs.chip)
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
    # configs/types.py multiplies this fraction out again in floating point, and truncates.
    share, chips = per_device_batch(workload, layouts), layouts.dp * tp * cp * layouts.pp
    tokens = share / cores * workload.seq_len
    yield (tokens % 1 == 0) & (share * chips % 1 == 0), "a whole number of tokens for each chip in a pass"
    yield (
        ~jobs.recipe.has("loss", "chunked") | (tokens % LOSS_CHUNKS == 0),
        f"a chip's tokens in a pass to be a multiple of {LOSS_CHUNKS}, for the chunked loss",
    )


def _pipeline_rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    """layers/pipeline.py runs one program on every stage. Its circular pipeline is our interleaved one."""
    model, layouts, pp = jobs.model, jobs.layout, jobs.layout.pp
    if model.moe and model.moe.dense_layers:
        yield pp == 1, "pp 1 for a model with dense layers among its experts, as all stages are alike"
    if len(BLOCKS[block_of(model)].cycle) > 1:
        yield pp == 1, "pp 1 for a block whose layers differ, as its pipeline stacks one kind of layer"
    yield (pp == 1) | base.scheduled(layouts, "gpipe", "interleaved"), "the gpipe or interleaved schedule"
    yield model.layers % (pp * layouts.vpp) == 0, f"pp × vpp to divide the {model.layers} layers"
    yield (layouts.first_stage_less == 0) & (layouts.last_stage_less == 0), "even pipeline stages"
    microbatches = base.microbatches(jobs.workload, layouts)
    yield microbatches % pp == 0, "the number of microbatches to be a multiple of pp"
    yield (
        (pp > 1) | jobs.recipe.reduce_each_microbatch | (microbatches == 1) | (layouts.zero == 0),
        "reduce_each_microbatch without a pipeline: it accumulates sharded gradients",
    )


def _attention_rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    """configs/types.py, from context_parallel_strategy on, and layers/attention_op.py."""
    model, recipe, seq_len, cp = jobs.model, jobs.recipe, jobs.workload.seq_len, jobs.layout.cp
    on_tpu, is_naive = jobs.chip.fabric == "torus", jobs.stack.attention == "naive"
    yield (cp == 1) | (seq_len % (_LANES * cp) == 0), f"{_LANES} × cp to divide seq_len {seq_len}"
    if on_tpu and not is_naive:
        yield np.asarray(seq_len % _LANES == 0), f"seq_len to be a multiple of {_LANES}, or naive attention"
    if model.linear_attention or model.sparse:
        yield cp == 1, "cp 1 for linear or sparse attention"
    if model.sparse:
        yield np.asarray(on_tpu or is_naive), "a TPU, or naive attention, for sparse attention"
    ring = recipe.has("cp_exchange", "ring") & (cp > 1)
    ulysses = recipe.has("cp_exchange", "all-to-all") & (cp > 1)
    if is_naive or BLOCKS[block_of(model)].cycle != "A":
        yield ~(ring | ulysses), "cp_exchange all-gather for window attention, and for naive attention"
    if model.mla or not on_tpu:
        yield ~ulysses, "a TPU, and attention that is not latent, for cp_exchange all-to-all"
    yield (
        ~ulysses | (model.kv_heads % (cp * jobs.layout.tp) == 0),
        f"cp × tp to divide the {model.kv_heads} key-value heads, for cp_exchange all-to-all",
    )
    if on_tpu:
        yield (
            ~ring | ((cp % 2 == 0) & (seq_len % (cp * cp) == 0) & (seq_len % (2 * _LANES * cp) == 0)),
            f"an even cp, and both cp² and {2 * _LANES} × cp to divide seq_len, for cp_exchange ring",
        )
        if model.mla or model.mtp_layers:
            yield ~ring, "cp_exchange all-gather for latent attention or multi-token prediction"


def _recompute_rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    """layers/nnx_decoders.py gives all layers one policy, which keeps only named outputs of matmuls."""
    model, recipe = jobs.model, jobs.recipe
    yield recipe.recompute_layers == 0, "recompute_layers left out: all its layers have one policy"
    yield recipe.offload_share == 0, "offload_share left out: all its layers have one policy"
    other = jobs.layout.recompute != SELECTIVE
    mlp, moe = recipe.has("recompute_modules", "mlp"), recipe.has("recompute_modules", "moe")
    feed_forwards = (mlp | (not has_dense_mlp(model))) & (moe | (model.moe is None))
    yield (
        other
        | recipe.has("recompute_modules", "norms")
        & (recipe.has("recompute_modules", "activation") | feed_forwards),
        "norms and activation among recompute_modules: it cannot keep them",
    )
    if model.moe and has_dense_mlp(model):
        yield other | ~moe | mlp, "mlp as well as moe in recompute_modules: their tensors share names"


def _state_rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    """optimizers/optimizers.py."""
    recipe, block = jobs.recipe, block_of(jobs.model)
    yield recipe.has("optimizer", "adamw", "muon", "sgd"), "the optimizer adamw, muon or sgd"
    if not BLOCKS[block].muon:
        yield ~recipe.has("optimizer", "muon"), f"an optimizer other than muon for its {block} block"
    yield recipe.has("optimizer_state", "fp32", "bf16"), "optimizer_state fp32 or bf16"
    narrow_weights = recipe.has("master_weights", "none")
    yield (
        ~recipe.has("optimizer", "adamw") | (recipe.has("optimizer_state", "bf16") == narrow_weights),
        "optimizer_state bf16 with master_weights none, and only then: Adam's second moment has the "
        "weights' type",
    )
    yield ~narrow_weights | recipe.has("gradients", "bf16"), "gradients bf16 with master_weights none"
    yield recipe.lora_rank == 0, "lora left out: only its separate fine-tuning program trains adapters"


def _kernel_rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    recipe = jobs.recipe
    yield recipe.has("loss", "plain", "chunked"), "the plain or chunked loss"
    yield recipe.loss_parallel | (jobs.layout.tp == 1), "loss_parallel: its tensor axis cuts the vocabulary"
    yield recipe.fused_kernels, "fused_kernels: XLA always fuses"
    yield ~recipe.fp8_weights & ~recipe.fp8_attention, "fp8_weights and fp8_attention off"
    yield recipe.has("cuda_graphs", "none"), "cuda_graphs none: XLA launches the step as one program"
    yield recipe.sharded_by == 0, "sharded_by left out: JAX shards it"


def _expert_rules(jobs: base.Candidates) -> Iterator[base.Rule]:
    """layers/moe.py, and its checks in configs/types.py."""
    layouts, recipe, block = jobs.layout, jobs.recipe, block_of(jobs.model)
    yield layouts.etp == layouts.tp, "etp = tp"
    yield layouts.shard % layouts.ep == 0, "ep to divide shard"
    yield recipe.has("dispatcher", "alltoall", "allgather"), "the alltoall or allgather dispatcher"
    yield recipe.has("expert_kernels", "grouped"), "grouped expert_kernels"
    yield ~recipe.ep_overlap, "ep_overlap off"
    yield (layouts.ep > 1) | recipe.has("routing", "learned"), "ep above 1 for balanced routing"
    dropless = recipe.capacity_factor == 0
    yield dropless | recipe.has("dispatcher", "alltoall"), "the alltoall dispatcher with a capacity_factor"
    if block in ("gpt_oss", "llama4"):
        yield dropless, f"capacity_factor left out for its {block} block"
