"""The dense parts of a layer, as one process would run them. The `*_parallel.py` files split them.

Activations are matrices with one row per token, so that splitting tokens never needs a copy.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, silu

from meshplan.engine import kernels
from meshplan.spec import blocks
from meshplan.spec.shapes import Traits

ROPE_BASE = 10_000.0
NORM_EPS = 1e-5


@dataclass
class Span:
    """The part of each sequence that this rank holds: pieces of equal length, which begin at `starts`."""

    starts: list[int]
    tokens: int
    head_dim: int
    device: torch.device
    whole: Callable[[Tensor], Tensor] = lambda rows: rows  # the rows of entire sequences, given ours

    def take(self, sequences: Tensor) -> Tensor:
        run = self.tokens // len(self.starts)
        return torch.cat([sequences[..., start : start + run] for start in self.starts], -1)

    @cached_property
    def turns(self) -> Tensor:
        """The rotation of each position and pair of channels."""
        positions = self.take(torch.arange(self.starts[-1] + self.tokens, device=self.device))
        rates = ROPE_BASE ** -(torch.arange(0, self.head_dim, 2, device=self.device) / self.head_dim)
        angles = positions[:, None, None] * rates
        return torch.polar(torch.ones_like(angles), angles)

    def rotate(self, heads: Tensor) -> Tensor:
        pairs = torch.view_as_complex(
            heads.float().view(-1, self.tokens, heads.size(1), self.head_dim // 2, 2)
        )
        return torch.view_as_real(pairs * self.turns).view(heads.shape).to(heads.dtype)


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, NORM_EPS)


class Attention(nn.Module):
    def __init__(self, part: blocks.Attention, span: Span) -> None:
        super().__init__()
        self.span, self.window = span, part.window
        queries, keys = part.heads * part.head_dim, part.kv_heads * part.head_dim
        self.query = nn.Linear(part.hidden, queries, bias="qkv_bias" in part.traits)
        self.key = nn.Linear(part.hidden, keys, bias="qkv_bias" in part.traits)
        self.value = nn.Linear(part.hidden, keys, bias="qkv_bias" in part.traits)
        self.out = nn.Linear(queries, part.hidden, bias="out_bias" in part.traits)
        self.query_norm = RMSNorm(part.head_dim) if "head_qk_norm" in part.traits else None
        self.key_norm = RMSNorm(part.head_dim) if "head_qk_norm" in part.traits else None

    def forward(self, x: Tensor) -> Tensor:
        span = self.span
        query, key, value = (
            project(x).unflatten(1, (-1, span.head_dim)) for project in (self.query, self.key, self.value)
        )
        if self.query_norm and self.key_norm:
            query, key = self.query_norm(query), self.key_norm(key)
        query, key, value = span.rotate(query), span.whole(span.rotate(key)), span.whole(value)
        sequences = len(query) // span.tokens
        query, key, value = (
            rows.unflatten(0, (sequences, -1)).transpose(1, 2) for rows in (query, key, value)
        )
        attended = kernels.attend(query, key, value, span.starts, self.window)
        out: Tensor = self.out(attended.transpose(1, 2).reshape(sequences * span.tokens, -1))
        return out


class FeedForward(nn.Module):
    def __init__(self, hidden: int, width: int, gated: bool, traits: Traits) -> None:
        super().__init__()
        self.gate = nn.Linear(hidden, width, bias="ffn_bias" in traits) if gated else None
        self.up = nn.Linear(hidden, width, bias="ffn_bias" in traits)
        self.down = nn.Linear(width, hidden, bias="ffn_bias" in traits)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(silu(self.gate(x)) * self.up(x) if self.gate else gelu(self.up(x)))
        return out
