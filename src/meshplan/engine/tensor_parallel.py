"""Tensor parallelism: each rank holds some heads, some feed-forward columns and some of the vocabulary.

Between those parts each rank holds its own tokens under sequence parallelism, and else all of them.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

from meshplan.engine.experts import MixtureOfExperts, Routed
from meshplan.engine.layers import Attention, FeedForward
from meshplan.engine.model import Chunk, Layer, Output

TOKENS = Shard(0)


def split_tensors(model: nn.Module, mesh: DeviceMesh, *, sp: bool) -> None:
    if mesh.size() == 1:
        return
    for module in list(model.modules()):
        for name, style in _plan(module, TOKENS if sp else Replicate()).items():
            if part := (getattr(module, name) if name else module):
                parallelize_module(part, mesh, style, src_data_rank=None)


def _plan(module: nn.Module, between: Placement) -> dict[str, ParallelStyle]:
    """How to split a module's children, by name. The empty name stands for the module itself."""
    gather = PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate())
    columns, rows = ColwiseParallel(), RowwiseParallel(output_layouts=between)
    own_tokens = SequenceParallel(sequence_dim=0, use_local_output=True)

    def replicated(*names: str) -> dict[str, ParallelStyle]:
        return dict.fromkeys(names if between == TOKENS else (), own_tokens)

    match module:
        case Chunk():
            return {"embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=between)}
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
            share = PrepareModuleInputOutput(
                input_layouts=between,
                desired_input_layouts=TOKENS,
                use_local_input=True,
                output_layouts=TOKENS,
                desired_output_layouts=between,
            )
            return {"": share, "router": own_tokens}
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
