"""Context parallelism: each rank holds some of every sequence, and gathers the keys and values of the rest.

A rank takes one early and one late run of tokens, so that the causal mask leaves each the same work.
"""

from functools import partial

import torch
from torch import Tensor
from torch.distributed._functional_collectives import all_gather_single
from torch.distributed.device_mesh import DeviceMesh

from meshplan.engine.layers import Span


def span_of(seq_len: int, head_dim: int, mesh: DeviceMesh, device: torch.device) -> Span:
    ranks, rank = mesh.size(), mesh.get_local_rank()
    if ranks == 1:
        return Span([0], seq_len, head_dim, device)
    run = seq_len // (2 * ranks)
    starts = [rank * run, seq_len - (rank + 1) * run]
    return Span(starts, 2 * run, head_dim, device, partial(_whole_sequences, mesh, run))


def _whole_sequences(mesh: DeviceMesh, run: int, rows: Tensor) -> Tensor:
    """The gradient of this gather is a reduce-scatter, which torch supplies."""
    gathered = all_gather_single(rows, 0, mesh.get_group())
    early, late = gathered.unflatten(0, (mesh.size(), -1, 2, run)).transpose(0, 1).unbind(2)
    return torch.cat([early, late.flip(1)], 1).flatten(0, 2)
