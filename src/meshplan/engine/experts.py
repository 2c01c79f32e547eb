"""A mixture of experts, as one process would run it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, grouped_mm, silu

from meshplan.engine.layers import FeedForward
from meshplan.engine.meshes import local
from meshplan.spec import blocks


class Experts(nn.Module):
    """Feed-forward parts side by side. Takes rows sorted by expert, and how many each expert has."""

    def __init__(self, part: blocks.Experts) -> None:
        super().__init__()
        wide = part.moe.experts, part.moe.expert_ffn, part.hidden
        self.gate = nn.Parameter(torch.empty(wide)) if part.gated else None
        self.up = nn.Parameter(torch.empty(wide))
        self.down = nn.Parameter(torch.empty(part.moe.experts, part.hidden, part.moe.expert_ffn))

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)

        def through(x: Tensor, weights: Tensor) -> Tensor:
            return grouped_mm(x, local(weights).mT, offs=ends)

        if self.gate is None:
            return through(gelu(through(rows, self.up)), self.down)
        return through(silu(through(rows, self.gate)) * through(rows, self.up), self.down)


def visit_experts(
    experts: Callable[[Tensor, Tensor], Tensor], count: int, x: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    """The weighted sum, for each token, of what its chosen experts make of it."""
    chosen = choices.flatten()
    order = chosen.argsort(stable=True)
    counts = chosen.new_zeros(count).scatter_add(0, chosen, torch.ones_like(chosen))
    rows = experts(x.index_select(0, order // choices.size(1)), counts)
    by_token = rows.index_select(0, order.argsort()).unflatten(0, choices.shape)
    summed: Tensor = (by_token * weights[..., None]).sum(1)
    return summed


class Routed(nn.Module):
    """Top-k routing that drops no token. `balanced` deals tokens round the experts, whatever their scores."""

    def __init__(self, part: blocks.Experts, balanced: bool) -> None:
        super().__init__()
        self.count, self.top_k, self.balanced = part.moe.experts, part.moe.top_k, balanced
        self.router = nn.Linear(part.hidden, part.moe.experts, bias=False)
        self.experts = Experts(part)
        self.visit: Callable[[Tensor, Tensor, Tensor], Tensor] = self._visit_here

    def _visit_here(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        return visit_experts(self.experts, self.count, x, choices, weights)

    def forward(self, x: Tensor) -> Tensor:
        scores = self.router(x).float().softmax(1)
        if self.balanced:
            choices = torch.arange(len(x) * self.top_k, device=x.device).view(len(x), -1) % self.count
        else:
            choices = scores.detach().topk(self.top_k).indices
        return self.visit(x, choices, scores.gather(1, choices).to(x.dtype))


class MixtureOfExperts(nn.Module):
    def __init__(self, part: blocks.Experts, balanced: bool) -> None:
        super().__init__()
        self.routed = Routed(part, balanced)
        width = part.moe.shared_ffn
        self.shared = FeedForward(part.hidden, width, part.gated, part.traits) if width else None
        gated = "shared_expert_gate" in part.traits
        self.shared_gate = nn.Linear(part.hidden, 1, bias=False) if gated else None

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.routed(x)
        if self.shared:
            out = out + (
                self.shared(x) * self.shared_gate(x).sigmoid() if self.shared_gate else self.shared(x)
            )
        return out
