"""The model in one process, written out from its definition: no kernel, mesh or optimizer of the engine."""

import torch
from engine.tasks import RATE, SEED, batch
from torch.nn.functional import cross_entropy, gelu, linear, silu

from meshplan.engine.layers import Span
from meshplan.engine.model import Chunk


def initial_weights(model, device="cpu"):
    with torch.device(device):
        chunk = Chunk(model, range(model.layers), Span([0], 1, 2, device), first=True, last=True)
    chunk.tie()
    chunk.initialise(SEED)
    return {name: each.detach().cpu().double().requires_grad_() for name, each in chunk.weights().items()}


class Reference:
    def __init__(self, model, weights):
        self.model, self.weights = model, weights

    def norm(self, x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * self.weights[f"{name}.weight"]

    def linear(self, x, name):
        return linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def feed_forward(self, x, project):
        inner = silu(project(x, "gate")) * project(x, "up") if self.model.gated else gelu(project(x, "up"))
        return project(inner, "down")

    def dense(self, x, name):
        return self.feed_forward(x, lambda y, part: self.linear(y, f"{name}.{part}"))

    def sparse(self, x, name):
        scores = self.linear(x, f"{name}.routed.router").softmax(-1)
        scores = scores * (scores >= scores.topk(self.model.moe.top_k).values[..., -1:])
        out = self.dense(x, f"{name}.shared")
        if "shared_expert_gate" in self.model.traits:
            out = out * self.linear(x, f"{name}.shared_gate").sigmoid()
        for index in range(self.model.moe.experts):

            def project(y, part, index=index):
                return y @ self.weights[f"{name}.routed.experts.{part}"][index].T

            out = out + scores[..., index, None] * self.feed_forward(x, project)
        return out

    def attention(self, x, name, window):
        width, positions = self.model.head_dim, torch.arange(x.size(1))
        angles = positions[:, None, None] * 10_000 ** -(torch.arange(0, width, 2).double() / width)

        def heads(part):
            y = self.linear(x, f"{name}.{part}").unflatten(-1, (-1, width))
            if part != "value":
                y = self.norm(y, f"{name}.{part}_norm") if "head_qk_norm" in self.model.traits else y
                a, b, cos, sin = y[..., 0::2], y[..., 1::2], angles.cos(), angles.sin()
                y = torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)
            return y.repeat_interleave(self.model.heads // y.size(2), 2)

        scores = torch.einsum("bqhd,bkhd->bhqk", heads("query"), heads("key")) / width**0.5
        distance = positions[:, None] - positions
        shares = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf).softmax(-1)
        return self.linear(torch.einsum("bhqk,bkhd->bqhd", shares, heads("value")).flatten(2), f"{name}.out")

    def loss(self, tokens):
        model, x = self.model, self.weights["embedding.weight"][tokens[:, :-1]]
        for index in range(model.layers):
            name, window = f"layers.{index}", model.window if model.mixer_pattern[index] == "W" else x.size(1)
            x = x + self.attention(self.norm(x, f"{name}.attention_norm"), f"{name}.attention", window)
            part = self.sparse if model.feed_forward_pattern[index] == "E" else self.dense
            x = x + part(self.norm(x, f"{name}.feed_forward_norm"), f"{name}.feed_forward")
        logits = self.linear(self.norm(x, "output.norm"), "embedding" if model.tied else "output.head")
        return cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def two_steps(job, device="cpu"):
    """The losses of two steps and the gradients of the first, in double precision."""
    weights = initial_weights(job.model, device)
    groups = [
        {
            "params": [each for each in weights.values() if (each.ndim > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    optimizer, losses, gradients = torch.optim.AdamW(groups, RATE, betas=(0.9, 0.95)), [], None
    for step in range(2):
        loss = Reference(job.model, weights).loss(batch(job, step))
        loss.backward()
        losses.append(loss.item())
        gradients = gradients or {name: each.grad.numpy().copy() for name, each in weights.items()}
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return losses, gradients
