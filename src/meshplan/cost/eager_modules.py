"""The activations of Hugging Face's model code, run an operator at a time under autocast.

Nothing here is fitted. Each term is a tensor that `meshplan rehearse --with-trainer` finds alive.
"""

import numpy as np

from meshplan.cost.arrays import Column, any_job, maximum
from meshplan.cost.context_parallel import cp_saved_bytes
from meshplan.cost.dimensions import PartShape
from meshplan.cost.experts import routed_elements, routed_tokens
from meshplan.cost.lora import INPUT_TARGETS, OUTPUT_TARGETS, adapters_of, is_quantised, stacks_experts
from meshplan.cost.optimizers import has_master
from meshplan.cost.table import Constants, Jobs
from meshplan.spec.runtime import NAIVE

_SCORE_BYTES = 6  # eager attention keeps its softmax in fp32, and again in 16 bits
_NORM_BACKWARD_BYTES = 20  # five fp32 gradients are alive at once inside an unfused RMSNorm
_TILE_TOKENS = 4096  # trl/kernels/chunked_logprob.py


def _under_autocast(jobs: Jobs) -> Column:
    """Whether the trained weights are fp32 and autocast casts them. FSDP and DeepSpeed use 16-bit copies."""
    return has_master(jobs) & ~jobs.recipe.has("sharded_by", "fsdp", "deepspeed")


def runs_in_fp32(jobs: Jobs) -> Column:
    """Whether the model's weights, and so its residual stream, are fp32 and cast for each matmul."""
    return _under_autocast(jobs) & (jobs.trains_weights | jobs.recipe.has("lora_base", "fp32"))


def residual_element_bytes(jobs: Jobs) -> Column:
    """Bytes of one element of the residual stream."""
    return np.where(runs_in_fp32(jobs), 4.0, jobs.machine.element_bytes)


def _copies_inputs(jobs: Jobs) -> Column:
    """Whether each matmul saves its own cast copy of its input, instead of sharing one.

    PEFT casts an adapter's input to fp32, and autocast casts it back. Its quantised layers skip that.
    """
    return runs_in_fp32(jobs) | (_under_autocast(jobs) & ~is_quantised(jobs) & ~jobs.trains_weights)


def _norm_bytes(jobs: Jobs, size: Column) -> Column:
    """Bytes that a norm saves for each element of its input, which has `size` bytes.

    Unfused, that is the input in fp32, and also the normalised value if the norm's scale is trained.
    """
    normalised = np.where(jobs.model.scales_norms_in_fp32, 4.0, size) * jobs.trains_weights
    unfused = 4.0 + normalised * jobs.model.gated  # ungated models have LayerNorm, which is one operator
    return np.where(jobs.recipe.fused_kernels, size, unfused)


def _saved_inputs(jobs: Jobs, part: PartShape, targets: tuple[str, ...], matrices: Column) -> Column:
    """How many times the input of these matmuls is kept."""
    readers = matrices * jobs.trains_weights
    if any_job(jobs.recipe.lora_rank):
        readers = readers + adapters_of(jobs, part, targets).count
    return np.where(_copies_inputs(jobs), readers, np.minimum(readers, 1))


def _expert_bytes(jobs: Jobs, k: Constants, part: PartShape) -> Column:
    size, trained = jobs.machine.element_bytes, jobs.trains_weights
    trains_up, trains_down = (trained | jobs.recipe.has("lora_targets", name) for name in ("up", "down"))
    activations = 1.0 * trains_down + (jobs.model.gated & ~jobs.recipe.fused_kernels)
    inner = (
        routed_tokens(jobs, k)
        / jobs.layout.etp
        * (part.routed_projected + part.routed_activated * activations)
    )
    # PEFT adds an adapter's product to the stacked weights, and autograd keeps that sum.
    merged = (2.0 * trains_up + trains_down) / 3 * part.routed_params * (stacks_experts(jobs) & ~trained)
    return (inner + routed_elements(jobs, k) * (1.0 + trains_up + stacks_experts(jobs)) + merged) * size


def saved_bytes(jobs: Jobs, k: Constants, part: PartShape) -> Column:
    """What a part keeps for its backward pass, without recomputation."""
    model, size, tokens_over_tp = jobs.model, jobs.machine.element_bytes, jobs.tokens / jobs.layout.tp
    is_mixer, has_matrices = part is model.mixer, part.split_params > 0
    norms = _norm_bytes(jobs, residual_element_bytes(jobs)) * (part.norms - part.wide_qk_norms)
    inputs = _saved_inputs(jobs, part, INPUT_TARGETS, (3.0 if is_mixer else 1.0 + model.gated) * has_matrices)
    saved = jobs.tokens * (model.hidden * (norms + inputs * size) + 2 * part.latent * size)
    if any_job(jobs.recipe.lora_rank):
        saved = saved + jobs.tokens * jobs.recipe.lora_rank * adapters_of(jobs, part).count * size
    output_copies = _saved_inputs(jobs, part, OUTPUT_TARGETS, 1.0 * has_matrices)
    if is_mixer:
        # Attention keeps its own output, which the last matmul shares unless an adapter copies it.
        outputs = 1.0 + output_copies * (_copies_inputs(jobs) & ~runs_in_fp32(jobs))
        mixing = model.mixing
        scores = mixing.heads * jobs.seq_len * mixing.softmax_share * (jobs.runtime.attention_kernel == NAIVE)
        inner = (part.projected + part.activated * outputs) * size + part.normed * _norm_bytes(jobs, size)
        return saved + tokens_over_tp * (inner + scores * _SCORE_BYTES) + cp_saved_bytes(jobs)
    activations = output_copies + (model.gated & ~jobs.recipe.fused_kernels)
    saved = saved + tokens_over_tp * (part.projected + part.activated * activations) * size
    return (
        saved + _expert_bytes(jobs, k, part) * (part.routed_params > 0)
        if any_job(part.routed_params)
        else saved
    )


def backward_workspace(jobs: Jobs, k: Constants) -> Column:
    """The most that a layer's backward pass adds to what it saved: in its MLP, or in a closing norm."""
    model, recipe, size = jobs.model, jobs.recipe, jobs.machine.element_bytes
    residual, eager = jobs.tokens * model.hidden, ~recipe.fused_kernels
    adapted = recipe.has("lora_targets", "down")
    # Three gradients of the MLP's width replace the last matmul's saved input. Liger computes them in place.
    widths = np.where(eager & model.gated | adapted, 3.0 - (jobs.trains_weights | adapted), 1.0)
    # With an fp32 adapter the peak is in the forward pass instead. Alive then are the adapter's input in both
    # types, the part's input and output, and the embedding's output, which is held until the last layer is
    # done.
    casts = adapted & _copies_inputs(jobs) & ~runs_in_fp32(jobs)
    widths = np.where(casts, 3.0, widths)
    inner = jobs.tokens / jobs.layout.tp * np.maximum(model.dense.activated, model.sparse.activated) * widths
    in_norm = residual * _NORM_BACKWARD_BYTES * (eager & model.gated & (model.dense.norms > 1))
    routed: Column = 0.0
    if any_job(model.top_k):
        merges = stacks_experts(jobs) & recipe.has("lora_targets", "up", "down")
        activated = routed_tokens(jobs, k) / jobs.layout.etp * model.sparse.routed_activated
        routed = maximum(2 * routed_elements(jobs, k), 2 * activated, merges * model.sparse.routed_params / 3)
    return maximum(
        (inner + 3 * residual * casts) * size, in_norm, routed * size
    ) + residual * residual_element_bytes(jobs)


def head_gradient_bytes(jobs: Jobs) -> Column:
    """What a chunked loss holds of the head's gradient: an fp32 sum, and its copy in the weights' type."""
    embedding = jobs.model.vocab * jobs.model.hidden / jobs.layout.tp * jobs.trains_weights
    return (
        embedding
        * jobs.recipe.has("loss", "chunked")
        * (4.0 + jobs.machine.element_bytes * ~runs_in_fp32(jobs))
    )


def loss_bytes(jobs: Jobs, whole_loss: Column) -> Column:
    """The peak from the last layer's forward pass to its backward pass.

    `whole_loss` is the peak of a loss that is not chunked.
    """
    model, size, chunked = jobs.model, jobs.machine.element_bytes, jobs.recipe.has("loss", "chunked")
    residual, tile = jobs.tokens * model.hidden, jobs.runtime.loss_tile
    # A tile is worked on in place. Liger's chunks have about as many logits as the residual has elements.
    logits = np.where(tile > 0, np.minimum(jobs.tokens, _TILE_TOKENS) * tile / _TILE_TOKENS, residual) * size
    in_chunks = logits + residual * (4.0 + 2 * size) + head_gradient_bytes(jobs)
    whole = (
        whole_loss + (model.caps_logits * jobs.tokens * model.vocab + residual * jobs.trains_weights) * size
    )
    in_norm = residual * _NORM_BACKWARD_BYTES * (~jobs.recipe.fused_kernels & model.gated)
    saved = residual * _norm_bytes(jobs, residual_element_bytes(jobs))
    return saved + np.maximum(np.where(chunked, in_chunks, whole), in_norm)
