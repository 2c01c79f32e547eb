"""Recomputation of each layer's activations in the backward pass."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from meshplan.engine.model import Chunk
from meshplan.spec.job import Recompute
from meshplan.spec.model import Model

_MATMULS = (torch.ops.aten.mm, torch.ops.aten.addmm)
_ALWAYS_KEPT = (
    torch.ops.meshplan.attend,
    torch.ops.aten._scaled_dot_product_flash_attention,
    torch.ops.aten._scaled_dot_product_efficient_attention,
    torch.ops.aten._scaled_dot_product_cudnn_attention,
    torch.ops.aten.topk,
    torch.ops._c10d_functional.reduce_scatter_tensor,
    torch.ops._c10d_functional.all_to_all_single,
)


def recompute_layers(chunk: Chunk, model: Model, mode: Recompute) -> None:
    if mode == "none":
        return
    router = (model.hidden, model.moe.experts) if model.moe else None
    options: dict[str, Any] = {"context_fn": partial(_selective, router)} if mode == "selective" else {}
    for name, layer in chunk.layers.items():
        chunk.layers[name] = checkpoint_wrapper(layer, preserve_rng_state=False, **options)


def _selective(router: tuple[int, int] | None) -> Any:
    """torchtitan's choice: keep attention, what was exchanged, and every other dense matmul."""
    matmuls: Counter[bool] = Counter()

    def policy(context: Any, operator: Any, *arguments: Any, **_: Any) -> CheckpointPolicy:
        keep = operator.overloadpacket in _ALWAYS_KEPT
        if operator.overloadpacket in _MATMULS and arguments[-1].shape != router:
            matmuls[context.is_recompute] += 1
            keep = matmuls[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)
