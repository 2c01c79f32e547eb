"""Operators that a GPU runs as one fused kernel.

Torch's CPU versions of them keep fp32 copies or whole masks for the backward pass. These keep what
the GPU kernels keep, so that a rehearsal counts the tensors that a GPU would hold.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

aten = torch.ops.aten
_WINDOW_PIECE = 1024  # queries


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed: Tensor = aten._fused_rms_norm(x, weight.shape, weight, eps)[0]
    return normed


@torch.library.impl("aten::_fused_rms_norm", "cpu")
def _rms_norm(x: Tensor, _shape: Any, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    scale = x.float().square().mean(-1, keepdim=True).add(eps).rsqrt()
    return (x * scale * weight).to(x.dtype), scale


@torch.library.impl("aten::_fused_rms_norm_backward", "cpu")
def _rms_norm_backward(
    grad: Tensor, x: Tensor, _shape: Any, scale: Tensor, weight: Tensor, wanted: Any
) -> tuple[Tensor | None, Tensor | None]:
    unit, weighted = x * scale, grad.float() * weight
    grad_x = (weighted - unit * (weighted * unit).mean(-1, keepdim=True)) * scale
    grad_weight = (grad * unit).flatten(0, -2).sum(0)
    return grad_x.to(x.dtype) if wanted[0] else None, grad_weight.to(weight.dtype) if wanted[1] else None


def attend(query: Tensor, key: Tensor, value: Tensor, starts: Sequence[int], window: int | None) -> Tensor:
    """Causal attention over (batch, heads, tokens, width).

    The keys cover the whole sequence. The queries are equal runs of it, which begin at `starts`.
    """
    window = window if window and window < key.size(2) else 0
    if query.is_cpu:
        attended: Tensor = _attend(query, key, value, starts, window)[0]
        return attended
    return attend_in_runs(query, key, value, starts, window)


def attend_in_runs(query: Tensor, key: Tensor, value: Tensor, starts: Sequence[int], window: int) -> Tensor:
    """`attend` through torch's own choice of kernel, which is what a GPU runs."""
    pieces = []
    for start, run in zip(starts, query.chunk(len(starts), 2), strict=True):
        # A window needs a real mask. In pieces, masks grow with the sequence and not with its square.
        for piece in run.split(_WINDOW_PIECE if window else run.size(2), 2):
            first, end = max(start - window, 0) if window else 0, start + piece.size(2)
            seen = key[:, :, first:end], value[:, :, first:end]
            mask = (
                _visible(piece, end - first, [start - first], window)
                if window
                else _causal(piece.size(2), end)
            )
            pieces.append(scaled_dot_product_attention(piece, *seen, attn_mask=mask, enable_gqa=True))
            start = end
    return torch.cat(pieces, 2) if len(pieces) > 1 else pieces[0]


def _causal(queries: int, keys: int) -> Tensor:
    """Torch's token for a causal mask. Given its sizes at once, it allocates 8 unused bytes for each pair."""
    mask = causal_lower_right(0, 0)
    mask.seq_len_q, mask.seq_len_kv = queries, keys
    return mask


def pairs_attended(queries: int, starts: Sequence[int], window: int) -> float:
    """The area of the mask: how many pairs of a query and a key meet, in one head of one sequence."""

    def before(position: int) -> float:
        reach = min(window or position, position)
        return position * reach - reach * reach / 2

    return sum(before(start + queries // len(starts)) - before(start) for start in starts)


def _visible(query: Tensor, keys: int, starts: Sequence[int], window: int) -> Tensor:
    run = torch.arange(query.size(2) // len(starts), device=query.device)
    distance = torch.cat([run + start for start in starts])[:, None] - torch.arange(keys, device=query.device)
    return (distance >= 0) & (distance < (window or keys))


def _masking(query: Tensor, key: Tensor, starts: Sequence[int], window: int) -> dict[str, Any]:
    if query.size(2) == key.size(2) and not window:
        return {"is_causal": True}
    mask = torch.where(_visible(query, key.size(2), starts, window), 0.0, -torch.inf)
    return {"is_causal": False, "attn_mask": mask.to(query.dtype)}


@torch.library.custom_op("meshplan::attend", mutates_args=())
def _attend(
    query: Tensor, key: Tensor, value: Tensor, starts: Sequence[int], window: int
) -> tuple[Tensor, Tensor]:
    masking = _masking(query, key, starts, window)
    out, log_sums = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, **masking)
    return _by_token(out), log_sums.contiguous()


@torch.library.custom_op("meshplan::attend_backward", mutates_args=())
def _attend_backward(
    query: Tensor, key: Tensor, value: Tensor, starts: Sequence[int], window: int, rest: Sequence[Tensor]
) -> list[Tensor]:
    grad, out, log_sums = rest
    grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, query, key, value, out, log_sums, 0.0, **_masking(query, key, starts, window)
    )
    return [_by_token(each) for each in grads]


def _by_token(heads: Tensor) -> Tensor:
    """Store a token's heads side by side, as the projections around attention need them."""
    return heads.transpose(1, 2).contiguous().transpose(1, 2)


@_attend.register_fake
def _(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _by_token(torch.empty_like(query)), query.new_empty(query.shape[:3], dtype=torch.float32)


@_attend_backward.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
    return [_by_token(torch.empty_like(each)) for each in (query, key, value)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.set_materialize_grads(False)
    ctx.mask = inputs[3:]


def _backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    query, key, value, *outputs = ctx.saved_tensors
    return *_attend_backward(query, key, value, *ctx.mask, [grad, *outputs]), None, None


_attend.register_autograd(_backward, setup_context=_save)
