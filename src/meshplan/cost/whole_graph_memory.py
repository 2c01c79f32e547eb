"""The buffers of a step that XLA compiles whole, and whose memory it plans ahead.

The layers run as one loop, so what they save is one stacked array that lives until the loop ends, as do the
stacked gradients. Each count below matches XLA's own list of buffers: see docs/trainers/maxtext.md.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from meshplan.cost.arrays import Column, any_job
from meshplan.cost.context_parallel import key_value_bytes
from meshplan.cost.footprint import Params
from meshplan.cost.offload import offloaded_share
from meshplan.cost.operations import (
    EARLY,
    LOADING,
    LOSS,
    TOP_LAYER,
    TRAINING,
    UPDATE,
    Buffer,
)
from meshplan.cost.optimizers import has_master
from meshplan.cost.pipeline_memory import ACTIVATIONS
from meshplan.cost.rank import Rank
from meshplan.cost.recompute import recomputed_shares
from meshplan.cost.saved_activations import SCORE_BYTES
from meshplan.cost.sharding_memory import COPIES, GRADIENTS
from meshplan.cost.table import Jobs
from meshplan.spec.runtime import NAIVE

_LAYER_PASS = "a layer's backward pass"
_DISPATCHED_COPIES = 3  # the routed tokens, the experts' outputs and one gradient
_GATHERED_AT_ONCE = 0.5  # of a layer's dense weights
_FEWEST_ALIVE = 2  # layers of one loop iteration that stay alive however short memory is
_MEMORY_LIMIT = 0.95  # of a chip: libtpu's xla_jf_rematerialization_percent_shared_memory_limit
_LANES = 128
_GAPS = 0.03  # the share that is lost when XLA packs the temporaries into one block


def _routed_share(jobs: Jobs) -> Column:
    """Room for routed tokens, as a multiple of an even load. Shapes are fixed, so it is the worst case."""
    model, recipe, ep = jobs.model, jobs.recipe, jobs.layout.ep
    worst = np.minimum(ep, model.experts / np.maximum(model.top_k, 1))
    dropless = np.where(recipe.has("dispatcher", "allgather"), ep, worst)
    return np.where(recipe.capacity_factor > 0, recipe.capacity_factor, dropless)


def _padded(jobs: Jobs, head_dim: Column) -> Column:
    """A TPU stores an array's last axis in whole rows of lanes."""
    return np.where(jobs.machine.torus, np.ceil(head_dim / _LANES) * _LANES, head_dim)


def _attention_inputs(jobs: Jobs) -> Column:
    """The width of queries, keys and values. Latent attention repeats its one rotary key for every head."""
    mixing = jobs.model.mixing
    key, value = _padded(jobs, mixing.qk_dim), _padded(jobs, mixing.v_dim)
    heads = mixing.heads * key + mixing.kv_heads * (key + value)
    return np.maximum(jobs.model.mixer.projected, heads * mixing.softmax_share)


def _attention_output(jobs: Jobs) -> Column:
    return jobs.model.mixer.activated * _padded(jobs, jobs.model.mixing.v_dim) / jobs.model.mixing.v_dim


def _is_sequential_block(jobs: Jobs) -> Column:
    """Whether the feed-forward part follows attention. In a parallel block they share one input."""
    return jobs.model.dense.norms + jobs.model.sparse.norms > 0


def _saved_bytes(jobs: Jobs) -> Column:
    """What the average layer saves besides its input. Only the outputs of matmuls can be saved."""
    model, recomputed, sparse = jobs.model, recomputed_shares(jobs), jobs.model.sparse
    # A feed-forward part that is redone starts from attention's output, where that is kept.
    from_context = (1 - recomputed.attention) * np.where(sparse.per_layer > 0, recomputed.moe, recomputed.mlp)
    attention = (
        model.hidden * _is_sequential_block(jobs) * (1 - from_context)
        + _attention_inputs(jobs) * (1 - recomputed.mla_up)
        + model.mixer.latent * recomputed.mla_up * jobs.layout.tp
        + _attention_output(jobs) * (1 - recomputed.attention)
    )
    # A feed-forward part's output is needed again only by a norm that follows it, or by a router's weights.
    dense = sum(
        part.per_layer * (part.projected + model.hidden * (part.norms > 1)) for part in (model.dense, sparse)
    )
    routed = (
        sparse.per_layer * _routed_share(jobs) * (sparse.routed_projected + model.top_k * model.routed_width)
    )
    width = attention + dense * (1 - recomputed.mlp) + routed * (1 - recomputed.moe)
    return (1 - recomputed.layers) * width * jobs.tokens / jobs.layout.tp * jobs.machine.element_bytes


def _working_bytes(jobs: Jobs) -> Column:
    """Bytes of a layer in its backward pass, under any policy: what it kept is copied out of the stack."""
    model, recipe, sparse, tp = jobs.model, jobs.recipe, jobs.model.sparse, jobs.layout.tp
    share, size = _routed_share(jobs), jobs.machine.element_bytes
    # Doubled, for their gradients.
    attention = 2 * (_attention_inputs(jobs) + model.mixer.normed + _attention_output(jobs))
    experts = (
        sparse.projected + sparse.activated + share * (sparse.routed_projected + sparse.routed_activated)
    )
    dispatched = _DISPATCHED_COPIES * share * model.top_k * model.routed_width
    # With a capacity factor, tokens are dispatched and combined by multiplying with one-hot matrices.
    one_hot = 2 * recipe.capacity_factor * model.top_k * jobs.seq_len
    feed_forward = np.maximum(
        (model.dense.projected + model.dense.activated) / tp, experts / tp + dispatched + one_hot
    )
    # The input and output of each part's norm, and two gradients.
    residual = (4 + 2 * _is_sequential_block(jobs)) * model.hidden
    width = residual + attention / tp + feed_forward
    scores = (jobs.runtime.attention_kernel == NAIVE) * model.mixing.heads / tp * jobs.seq_len * SCORE_BYTES
    gathers_keys = recipe.has("cp_exchange", "all-gather") & (jobs.layout.cp > 1)
    return jobs.tokens * (width * size + scores) + 2 * gathers_keys * key_value_bytes(jobs)


def _params(rank: Rank) -> tuple[Params, Params]:
    """Parameters of a chip's layers, and all that it holds. Every stage has the embedding and the head."""
    model, footprint = rank.jobs.model, rank.footprint
    body = footprint.body.params * (model.layers + model.mtp_layers - model.leading_dense)
    layers = (body + footprint.leading.params * model.leading_dense) * (1 / rank.jobs.layout.pp)
    return layers, layers + footprint.inputs + footprint.outputs + footprint.embedding * (-1.0 * model.tied)


def _weights_and_gradients(rank: Rank) -> Iterator[Buffer]:
    jobs, state, size = rank.jobs, rank.state, rank.jobs.machine.element_bytes
    (layers, params), piped = _params(rank), jobs.layout.pp > 1
    own = state.total("updated", params)
    stored = np.where(has_master(jobs), 4.0, size)
    # Offloaded state returns whole, and not a layer at a time.
    yield Buffer("weights", state.total("host_weights", params), kind="weights")
    yield Buffer("optimizer state", state.total("host_optimizer", params), (UPDATE,), "optimizer")
    # The weights are cast, and transposed for the loop over layers, once before it.
    yield Buffer(COPIES, size * own, EARLY)
    accumulates = (jobs.microbatches > 1) & ~piped
    made = np.where(jobs.recipe.has("gradients", "bf16") & (jobs.microbatches == 1), size, stored)
    yield Buffer(GRADIENTS, made * own, (TOP_LAYER, UPDATE), "gradients")
    yield Buffer(GRADIENTS, accumulates * stored * own, EARLY, "gradients")
    if any_job(gathers_once := piped & ~jobs.recipe.reduce_each_microbatch):
        others = gathers_once * (sum(layers.counts) - state.total("updated", layers))
        yield Buffer(COPIES, others * size, EARLY)
        yield Buffer(GRADIENTS, others * stored, (TOP_LAYER,), "gradients")


def _layers_per_iteration(jobs: Jobs) -> Column:
    """The layers in one iteration of the loop, which is recomputed whole.

    That is a pipeline's chunk, or else one repeat of the model's pattern of layers.
    """
    model, layout = jobs.model, jobs.layout
    return np.where(layout.pp > 1, model.layers / (layout.pp * layout.vpp), model.cycle)


def _gathers(jobs: Jobs) -> Column:
    """How many gathered copies of a weight a chip makes."""
    layout, devices = jobs.layout, jobs.machine.devices
    return devices * ((layout.zero == 3) & (layout.shard * layout.cp > 1) | (devices > 1))


def _logit_bytes(rank: Rank) -> Column:
    """A pipeline's stages share out the loss of all its microbatches."""
    jobs = rank.jobs
    return rank.footprint.logit_bytes * np.where(jobs.layout.pp > 1, jobs.microbatches / jobs.layout.pp, 1.0)


def _forward(rank: Rank) -> Iterator[Buffer]:
    jobs, model, layout, boundary = (
        rank.jobs,
        rank.jobs.model,
        rank.jobs.layout,
        rank.footprint.boundary_bytes,
    )
    piped, per_iteration = layout.pp > 1, _layers_per_iteration(jobs)
    each = _saved_bytes(jobs) + boundary / np.where(piped, 1.0, per_iteration)
    # A pipeline saves activations in every iteration of its loop, even the idle ones.
    iterations = jobs.microbatches * layout.vpp + layout.pp - 1
    layers = np.where(piped, iterations * per_iteration, model.layers)
    on_chip = layers - offloaded_share(jobs) * (layers - per_iteration)
    yield Buffer(ACTIVATIONS, on_chip * each + piped * iterations * boundary, EARLY, "activations")
    yield Buffer(COPIES, _gathers(jobs) * rank.embedding("gathered"), (LOSS,))
    # The softmax is fused, so only 16-bit logits and their gradient exist.
    yield Buffer("logits", (2 + model.mtp_layers) * _logit_bytes(rank) + 2 * jobs.residual_bytes, (LOSS,))


def _backward(rank: Rank, room: Column) -> Iterator[Buffer]:
    """The backward pass's buffers.

    If they exceed `room`, XLA drops the waiting logits and recomputes some of an iteration's layers once
    more.
    """
    jobs, layer, per_iteration = rank.jobs, rank.footprint.body.params, _layers_per_iteration(rank.jobs)
    # Dense matrices are gathered one after another, but the experts' kernel takes all of theirs.
    at_once = replace(layer, layers=layer.layers * _GATHERED_AT_ONCE)
    in_turn = (jobs.layout.pp == 1) | jobs.recipe.reduce_each_microbatch
    gathered = _gathers(jobs) * in_turn * rank.state.total("gathered", at_once)
    working = _working_bytes(jobs)
    fewest = np.minimum(per_iteration, _FEWEST_ALIVE)
    # The head's gradient is put off until the layers are done, unless tensor parallelism needs it reduced.
    logits = _logit_bytes(rank) * (jobs.recipe.has("loss", "plain") & (jobs.layout.tp == 1))
    spare = room - fewest * (working + gathered) - jobs.model.mtp_layers * gathered
    wanted = (per_iteration - fewest) * (working + gathered) + logits
    granted = np.clip(spare / np.maximum(wanted, 1.0), 0.0, 1.0)
    layers = fewest + granted * (per_iteration - fewest)
    yield Buffer(_LAYER_PASS, layers * working, (TOP_LAYER,))
    yield Buffer(COPIES, (layers + jobs.model.mtp_layers) * gathered, (TOP_LAYER,))
    yield Buffer("logits", granted * logits, (TOP_LAYER,))


def whole_graph_buffers(rank: Rank) -> Iterator[Buffer]:
    params = _params(rank)[1]
    weights = rank.state.total("weights", params)
    optimizer = rank.state.total("optimizer", params)
    yield Buffer("weights", weights, (LOADING, *TRAINING), "weights")
    yield Buffer("optimizer state", optimizer, kind="optimizer")
    fixed = [*_weights_and_gradients(rank), *_forward(rank)]
    room = (_MEMORY_LIMIT * rank.jobs.machine.hbm_bytes - weights - optimizer) / (1 + _GAPS)
    room = room - sum(buffer.bytes for buffer in fixed if TOP_LAYER in buffer.alive)
    for buffer in (*fixed, *_backward(rank, room)):
        yield buffer
        yield Buffer("gaps between buffers", _GAPS * buffer.bytes, buffer.alive)
