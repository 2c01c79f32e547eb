"""AdamW with clipping, on each rank's own shares of the weights."""

from math import prod

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from meshplan.engine.meshes import local

BETAS = 0.9, 0.95
WEIGHT_DECAY = 0.1
MAX_GRAD_NORM = 1.0


class AdamW:
    """Its moments exist from the start, laid out like the weights, so that any layout can load them."""

    def __init__(self, weights: dict[str, Tensor], stage_ranks: int) -> None:
        self.weights, self.stage_ranks = weights, stage_ranks
        self.means = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        self.squares = {name: torch.zeros_like(weight) for name, weight in weights.items()}

    def state(self) -> dict[str, Tensor]:
        kinds = {"weight": self.weights, "mean": self.means, "square": self.squares}
        return {f"{kind}/{name}": each for kind, tensors in kinds.items() for name, each in tensors.items()}

    def _gradient(self, name: str) -> Tensor:
        gradient = self.weights[name].grad
        assert gradient is not None, f"{name} received no gradient"
        return local(gradient)

    @torch.no_grad()
    def square_norm(self, *, without: str | None) -> list[Tensor]:
        """Terms whose sum over all ranks is the squared norm of the whole gradient."""
        return [
            torch.linalg.vector_norm(self._gradient(name)).square() * (_shares(weight) / self.stage_ranks)
            for name, weight in self.weights.items()
            if name != without
        ]

    @torch.no_grad()
    def update(self, step: int, rate: float, norm: Tensor) -> None:
        """Take step number `step`, counted from 0, and drop the gradients."""
        for matrices in (True, False):
            names = [
                name
                for name, weight in self.weights.items()
                if (weight.ndim > 1) == matrices and local(weight).numel()
            ]
            adamw(
                [local(self.weights[name]) for name in names],
                [self._gradient(name) for name in names],
                [local(self.means[name]) for name in names],
                [local(self.squares[name]) for name in names],
                [],
                [torch.full((), float(step), device=norm.device) for _ in names],
                fused=True,
                grad_scale=(norm / MAX_GRAD_NORM).clamp(min=1),
                amsgrad=False,
                beta1=BETAS[0],
                beta2=BETAS[1],
                lr=rate,
                weight_decay=WEIGHT_DECAY * matrices,
                eps=1e-8,
                maximize=False,
            )
        for weight in self.weights.values():
            weight.grad = None


def _shares(weight: Tensor) -> int:
    """Into how many different pieces a weight is cut."""
    if not isinstance(weight, DTensor):
        return 1
    cuts = zip(weight.device_mesh.shape, weight.placements, strict=True)
    return prod(size for size, placement in cuts if not placement.is_replicate())
