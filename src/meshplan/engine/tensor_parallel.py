"""Tensor parallelism: each rank holds some heads, some feed-forward columns and some of the vocabulary.

Between those parts each rank holds its own tokens under sequence parallelism, and else all of them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.functional import embedding

from meshplan.engine.experts import MixtureOfExperts, Routed
from meshplan.engine.layers import Attention, FeedForward
from meshplan.engine.meshes import local
from meshplan.engine.model import Layer, Output

TOKENS = Shard(0)


def split_tensors(model: nn.Module, mesh: DeviceMesh, *, sp: bool) -> None:
    if mesh.size() == 1:
        return
    between = TOKENS if sp else Replicate()
    for module in list(model.modules()):
        for name, style in _plan(module, between).items():
            if part := (getattr(module, name) if name else module):
                parallelize_module(part, mesh, style, src_data_rank=None)
        if isinstance(module, nn.Embedding):
            module.weight = nn.Parameter(
                distribute_tensor(module.weight, mesh, [Shard(0)], src_data_rank=None)
            )
            module.forward = partial(_embed, module, mesh, between)  # type: ignore[method-assign]
        if isinstance(module, Routed) and not sp:
            module.visit = partial(_visit_in_shares, module.visit, mesh)


def _embed(table: nn.Embedding, mesh: DeviceMesh, between: Placement, tokens: Tensor) -> Tensor:
    """Torch's own sharded embedding would build the gradient of the whole table on every rank."""
    rows = local(table.weight)
    index = tokens - mesh.get_local_rank() * -(-table.num_embeddings // mesh.size())
    ours = (index >= 0) & (index < len(rows))
    found = embedding(index * ours, rows) * ours[:, None]
    return DTensor.from_local(found, mesh, [Partial()]).redistribute(mesh, [between]).to_local()


def _visit_in_shares(visit: Callable[..., Tensor], mesh: DeviceMesh, *tokens: Tensor) -> Tensor:
    """Where every rank has every token, each sends only its share of them to the experts."""
    shares = (DTensor.from_local(each, mesh, [Replicate()]).redistribute(mesh, [TOKENS]) for each in tokens)
    return DTensor.from_local(visit(*map(local, shares)), mesh, [TOKENS]).full_tensor()


def _plan(module: nn.Module, between: Placement) -> dict[str, ParallelStyle]:
    """How to split a module's children, by name. The empty name stands for the module itself."""
    gather = PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate())
    columns, rows = ColwiseParallel(), RowwiseParallel(output_layouts=between)
    own_tokens = SequenceParallel(sequence_dim=0, use_local_output=True)

    def replicated(*names: str) -> dict[str, ParallelStyle]:
        return dict.fromkeys(names if between == TOKENS else (), own_tokens)

    match module:
        case Layer():
            return replicated("attention_norm", "feed_forward_norm")
        case Attention():
            own_heads = SequenceParallel(sequence_dim=1, use_local_output=True)
            projections = {"query": columns, "key": columns, "value": columns, "out": rows}
            return {"": gather, "query_norm": own_heads, "key_norm": own_heads, **projections}
        case FeedForward():
            return {"": gather, "gate": columns, "up": columns, "down": rows}
        case MixtureOfExperts():
            return replicated("shared_gate")
        case Routed():
            return replicated("router")
        case Output():
            return replicated("norm") | {"head": ColwiseParallel(input_layouts=between)}
    return {}


def whole_vocabulary(logits: Tensor, vocab: int, mesh: DeviceMesh) -> Tensor:
    """Our columns of the logits as part of the whole, which `sharded_loss` never has to gather."""
    if mesh.size() == 1:
        return logits
    shape = logits.shape[:1] + (vocab,)  # noqa: RUF005  (stays a torch.Size)
    return DTensor.from_local(logits, mesh, [Shard(1)], shape=shape, stride=(vocab, 1))


@contextmanager
def sharded_loss(mesh: DeviceMesh) -> Iterator[None]:
    """Covers the backward pass as well as the loss."""
    if mesh.size() == 1:
        yield
    else:
        with loss_parallel():
            yield
