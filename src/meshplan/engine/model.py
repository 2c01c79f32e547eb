"""A run of a transformer's layers, and its initial weights."""

import zlib

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from meshplan.engine.experts import MixtureOfExperts
from meshplan.engine.layers import Attention, FeedForward, RMSNorm, Span
from meshplan.engine.meshes import local
from meshplan.spec import blocks
from meshplan.spec.model import Model
from meshplan.spec.tensors import Block

WEIGHT_SCALE = 0.02
SECOND_COPY = "'"  # marks a tied embedding's other copy, where one rank has both ends of a pipeline


class Layer(nn.Module):
    def __init__(self, model: Model, block: Block, span: Span, balanced: bool) -> None:
        super().__init__()
        mixer, part = block.mixer, block.feed_forward
        assert isinstance(mixer, blocks.Attention)
        assert isinstance(part, blocks.FeedForward | blocks.Experts)
        self.attention_norm = RMSNorm(model.hidden)
        self.attention = Attention(mixer, span)
        self.feed_forward_norm = RMSNorm(model.hidden)
        self.feed_forward = (
            MixtureOfExperts(part, balanced)
            if isinstance(part, blocks.Experts)
            else FeedForward(part.hidden, part.ffn, part.gated, part.traits)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        out: Tensor = x + self.feed_forward(self.feed_forward_norm(x))
        return out


class Output(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.norm = RMSNorm(model.hidden)
        self.head = nn.Linear(model.hidden, model.vocab, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.norm(x))
        return logits


class Chunk(nn.Module):
    """Some layers, after the embedding if the chunk is `first` and before the head if it is `last`."""

    def __init__(
        self, model: Model, layers: range, span: Span, *, first: bool, last: bool, balanced: bool = False
    ) -> None:
        super().__init__()
        self.tied, every = model.tied, model.blocks
        self.embedding = nn.Embedding(model.vocab, model.hidden) if first else None
        self.layers = nn.ModuleDict({str(each): Layer(model, every[each], span, balanced) for each in layers})
        self.output = Output(model) if last else None

    def forward(self, x: Tensor) -> Tensor:
        if self.embedding:
            x = self.embedding(x.flatten())
        for layer in self.layers.values():
            x = layer(x)
        return self.output(x) if self.output else x

    def tie(self) -> bool:
        """Let the head use the embedding's weight, if it should and both are here."""
        if not (self.tied and self.embedding and self.output):
            return False
        self.output.head.weight = self.embedding.weight
        return True

    def weights(self) -> dict[str, nn.Parameter]:
        """The weights, by names that are the same under every layout."""
        named = {
            name.replace("_checkpoint_wrapped_module.", ""): each for name, each in self.named_parameters()
        }
        if self.tied and "output.head.weight" in named:
            named["embedding.weight"] = named.pop("output.head.weight")
        return named

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        """Draw each whole weight from its own generator and keep our share, so that no layout changes it."""
        for name, weight in self.weights().items():
            if weight.ndim == 1:
                local(weight).fill_(0 if name.endswith("bias") else 1)
                continue
            generator = torch.Generator(weight.device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            whole = torch.randn(weight.shape, generator=generator, device=weight.device).mul_(WEIGHT_SCALE)
            if isinstance(weight, DTensor):
                whole = distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
            local(weight).copy_(local(whole))
