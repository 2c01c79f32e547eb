"""Counts what one rank computes, sends and holds, on real tensors or on fake ones."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from meshplan.engine.kernels import pairs_attended
from meshplan.engine.meshes import local

# Each collective's kind, and which argument is the whole array; None where that is the result.
_COLLECTIVES = {
    "c10d::allreduce_": ("all_reduce", 0),
    "c10d::_allgather_base_": ("all_gather", 0),
    "c10d::_reduce_scatter_base_": ("reduce_scatter", 1),
    "c10d::send": ("send_recv", 0),
    "_c10d_functional::all_reduce": ("all_reduce", 0),
    "_c10d_functional::all_gather_into_tensor": ("all_gather", None),
    "_c10d_functional::reduce_scatter_tensor": ("reduce_scatter", 0),
    "_c10d_functional::all_to_all_single": ("all_to_all", 0),
}
_NO_TRAFFIC = {"c10d::recv_", "_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd"}
# As in the estimate, scores that the backward kernel computes again are not counted.
_ATTENTION_MATMULS = {"meshplan::attend": 2, "meshplan::attend_backward": 4}


class Meter(TorchDispatchMode):
    """Sees each operator on local tensors, after DTensor has turned it into local work and collectives."""

    def __init__(self, group_axes: dict[str, str]) -> None:
        super().__init__()
        self.group_axes = group_axes
        self.repeats = 1  # how many microbatches the one that is running stands for
        self.matmul_flops = self.attention_flops = 0.0
        self.calls: Counter[tuple[str, str, int]] = Counter()  # by kind, axis and ranks
        self.bytes: Counter[tuple[str, str, int]] = Counter()
        self.live_bytes = self.peak_bytes = 0
        self._sizes: dict[int, int] = {}

    @contextmanager
    def watching(self, held: Iterable[Tensor]) -> Iterator[None]:
        """Meter what runs inside, given the tensors that exist beforehand."""
        resize = UntypedStorage.resize_

        def resize_and_count(storage: UntypedStorage, size: int) -> Any:  # how FSDP frees gathered weights
            resize(storage, size)
            self._hold(storage)

        with torch.no_grad():
            for tensor in held:
                self._hold(local(tensor).untyped_storage())
        with (
            patch.object(UntypedStorage, "resize_", resize_and_count),
            _unwatched("_propagate_tensor_meta_non_cached"),
            _unwatched("propagate_op_sharding_non_cached"),
            self,
        ):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types or AsyncCollectiveTensor in types:
            return NotImplemented
        result = func(*args, **kwargs or {})
        if func.is_view:  # takes no memory, and may be of scratch that is the backend's own
            return result
        self._count(func._schema.name, args, result)
        for each in result if isinstance(result, list | tuple) else [result]:
            if isinstance(each, Tensor) and not isinstance(each, AsyncCollectiveTensor):
                self._hold(each.untyped_storage())
        return result

    def _count(self, name: str, args: Any, result: Any) -> None:
        if name in ("aten::mm", "aten::addmm"):
            self.matmul_flops += self.repeats * 2 * result.numel() * args[-1].size(0)
        elif name == "aten::_grouped_mm":
            self.matmul_flops += self.repeats * 2 * args[0].numel() * args[1].size(-1)
        elif name in _ATTENTION_MATMULS:
            *heads, queries, width = args[0].shape
            pairs = prod(heads) * pairs_attended(queries, *args[3:5])
            self.attention_flops += self.repeats * _ATTENTION_MATMULS[name] * 2 * pairs * width
        elif "c10d" in name and name not in _NO_TRAFFIC:
            kind, argument = _COLLECTIVES[name]
            whole = result if argument is None else args[argument]
            size = sum(each.nbytes for each in (whole if isinstance(whole, list) else [whole]))
            group = _group_of(args)
            if group.size() > 1:
                key = kind, self.group_axes.get(group.group_name, "world"), group.size()
                self.calls[key] += self.repeats
                self.bytes[key] += self.repeats * size

    def _hold(self, storage: UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()
        if key not in self._sizes:
            weakref.finalize(storage, self._release, key).atexit = False
        growth = size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.live_bytes += growth  # with no call in it, as a backend's thread may be in `_release`
        if self.live_bytes > self.peak_bytes:
            self.new_peak()

    def new_peak(self) -> None:
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _release(self, key: int) -> None:
        size = self._sizes.pop(key)
        self.live_bytes -= size


def _group_of(args: Any) -> dist.ProcessGroup:
    boxed = next((each for each in args if isinstance(each, torch.ScriptObject)), None)
    if boxed is not None:
        return dist.ProcessGroup.unbox(boxed)
    return _resolve_process_group(args[-1]) if isinstance(args[-1], str) else args[-1]  # type: ignore[arg-type]


def _unwatched(method: str) -> Any:
    """DTensor works out shapes on scratch tensors of the global size, which no rank ever holds."""
    original = getattr(ShardingPropagator, method)

    def outside_modes(*args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            return original(*args, **kwargs)

    return patch.object(ShardingPropagator, method, outside_modes)
