"""Sizes of the activations that parallelism moves, for one microbatch and layer."""

import numpy as np

from meshplan.cost.table import Jobs
from meshplan.cost.tree import Column


def stream_bytes(jobs: Jobs) -> Column:
    """The residual stream, gathered over tensor-parallel ranks."""
    return jobs.tokens * jobs.model.hidden * jobs.machine.element_bytes


def cp_bytes(jobs: Jobs) -> Column:
    """Keys and values of whole sequences."""
    mixing, layout = jobs.model.mixing, jobs.layout
    width = np.maximum(mixing.kv_heads / layout.tp, 1) * (mixing.qk_dim + mixing.v_dim) * mixing.softmax_share
    return layout.micro_batch * jobs.seq_len * width * jobs.machine.element_bytes


def dispatch_bytes(jobs: Jobs) -> Column:
    """What one rank sends to experts, its own included."""
    model = jobs.model
    return jobs.tokens / jobs.layout.tp * model.top_k * model.routed_width * jobs.machine.element_bytes


def routed_elements(jobs: Jobs) -> Column:
    """What a rank's experts receive."""
    return jobs.routed_tokens * jobs.model.top_k * jobs.model.routed_width


def pooled_bytes(jobs: Jobs) -> Column:
    """What expert tensor parallelism gathers: torch pools tokens, and others the copies sent to experts."""
    tokens = stream_bytes(jobs) / jobs.layout.tp
    return np.where(jobs.trainer.dtensor, tokens, dispatch_bytes(jobs)) * jobs.layout.etp
