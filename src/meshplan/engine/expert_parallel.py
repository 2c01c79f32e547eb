"""Expert parallelism: each rank holds some experts, and tokens travel to them and back.

Under expert tensor parallelism, the ranks that hold slices of the same experts first pool their tokens.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed._functional_collectives import (
    all_gather_single,
    all_to_all_single,
    reduce_scatter_single,
    wait_tensor,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from meshplan.engine.experts import Routed, visit_experts


def spread_experts(model: nn.Module, mesh: DeviceMesh) -> None:
    axes = tuple(axis for axis in ("ep", "etp") if mesh[axis].size() > 1)
    for routed in model.modules():
        if not (axes and isinstance(routed, Routed)):
            continue
        for name, weight in list(routed.experts.named_parameters()):
            split = {"ep": Shard(0), "etp": Shard(2 if name == "down" else 1)}
            share = distribute_tensor(weight, mesh[axes], [split[axis] for axis in axes], src_data_rank=None)
            routed.experts.register_parameter(name, nn.Parameter(share))
        routed.visit = _Dispatch(routed, mesh["ep"], mesh["etp"])


@dataclass
class _Dispatch:
    routed: Routed
    ep: DeviceMesh
    etp: DeviceMesh

    def __call__(self, *tokens: Tensor) -> Tensor:
        experts = self._exchange if self.ep.size() > 1 else self.routed.experts
        visit = partial(visit_experts, experts, self.routed.count)
        if self.etp.size() == 1:
            return visit(*tokens)
        group = self.etp.get_group()
        pooled = (all_gather_single(each, 0, group) for each in tokens)
        summed: Tensor = reduce_scatter_single(visit(*pooled), "sum", 0, group)
        return summed

    def _exchange(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Send rows, sorted by expert, to the ranks of their experts, and return what comes back."""
        group, ranks = self.ep.get_group(), self.ep.size()
        arriving = wait_tensor(all_to_all_single(counts, None, None, group)).view(ranks, -1)
        if self.routed.balanced:
            sent = self._even_shares(len(rows))
            received = [sent[self.ep.get_local_rank()]] * ranks
        else:
            sent, received = counts.view(ranks, -1).sum(1).tolist(), arriving.sum(1).tolist()
        # Rows arrive sorted by sender and then by expert, and the experts need them the other way round.
        expert = torch.arange(arriving.size(1), device=rows.device).repeat(ranks)
        order = expert.repeat_interleave(arriving.flatten(), output_size=sum(received)).argsort(stable=True)
        rows = all_to_all_single(rows, received, sent, group).index_select(0, order)
        rows = self.routed.experts(rows, arriving.sum(0)).index_select(0, order.argsort())
        return all_to_all_single(rows, sent, received, group)

    def _even_shares(self, rows: int) -> list[int]:
        """Rows for each rank under balanced routing, known without reading a tensor's values."""
        each, spare = divmod(rows // self.etp.size(), self.routed.count)
        held = self.routed.count // self.ep.size()
        firsts = range(0, self.routed.count, held)
        return [self.etp.size() * (held * each + min(max(spare - first, 0), held)) for first in firsts]
