# mypy: disable-error-code="no-untyped-call"
"""Follows every tensor's life, to find the most bytes that are alive at once and what they are."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

# Beside pointwise operators and reductions, what a compiler fuses into its neighbours.
_FUSED = {"_to_copy", "clone", "cat", "full", "gather", "scatter", "index", "iota", "convert_element_type"}
_FUSED |= {"slice_scatter", "constant_pad_nd", "_unsafe_view", "scalar_tensor", "sum", "amax", "mean"}


def _storages(value: Any) -> Iterator[tuple[UntypedStorage, Tensor]]:
    for each in tree_leaves(value):
        if is_traceable_wrapper_subclass(each):
            yield from _storages([getattr(each, name) for name in each.__tensor_flatten__()[0]])
        elif isinstance(each, Tensor):
            yield each.untyped_storage(), each


class LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.kind: str | None = None  # of what is being made, where a caller knows it
        self.fusing = False  # inside a compiled graph
        self.held: dict[int, tuple[str, str, int]] = {}  # by storage: its kind, what made it, and its bytes
        self.on_host: set[int] = set()
        self.live = self.peak = 0
        self.at_peak: list[tuple[str, str, int]] = []
        self._rising = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types or AsyncCollectiveTensor in types:
            return NotImplemented
        result = func(*args, **kwargs or {})
        if getattr(func, "is_view", False) or func.namespace == "prim":
            return result
        name = func.__name__.partition(".")[0]
        if self.fusing:  # a fused result is stored only if another kernel reads it
            if name in _FUSED or {torch.Tag.pointwise, torch.Tag.reduction} & set(func.tags):
                return result
            # Inductor turns index_put back into an update in place: torch/_inductor/fx_passes/reinplace.py.
            self.hold(args[1:] if name == "index_put" else args, maker=f"input of {name}")
        self.hold(result, maker=name)
        return result

    def hold(self, tensors: Any, kind: str | None = None, maker: str = "") -> None:
        in_backward = torch._C._current_graph_task_id() >= 0
        kind = kind or self.kind or ("backward pass" if in_backward else "activations")
        for storage, tensor in _storages(tensors):
            if id(storage) not in self.held and id(storage) not in self.on_host:
                weakref.finalize(storage, self._release, id(storage)).atexit = False
                self.held[id(storage)] = kind, f"{maker} {tensor.dtype} {list(tensor.shape)}", 0
                self.resized(storage)

    def resized(self, storage: UntypedStorage) -> None:
        if id(storage) in self.held:
            self._set(id(storage), storage.nbytes())

    def move_to_host(self, tensors: Any) -> None:
        for storage, _ in _storages(tensors):
            self._release(id(storage))
            self.on_host.add(id(storage))
            weakref.finalize(storage, self.on_host.discard, id(storage)).atexit = False

    def _set(self, key: int, size: int) -> None:
        kind, maker, before = self.held[key]
        if size < before:
            self._note_peak()
        self.held[key] = kind, maker, size
        self.live += size - before
        if self.live > self.peak:
            self.peak, self._rising = self.live, True

    def _release(self, key: int) -> None:
        if key in self.held:
            self._set(key, 0)
            del self.held[key]

    def _note_peak(self) -> None:
        if self._rising:
            self.at_peak, self._rising = list(self.held.values()), False

    def peak_by(self, key: Callable[[str, str], str]) -> dict[str, int]:
        """The bytes that were alive at the peak, summed by a function of their kind and maker."""
        self._note_peak()
        totals: Counter[str] = Counter()
        for kind, maker, size in self.at_peak:
            totals[key(kind, maker)] += size
        return {name: size for name, size in totals.most_common() if size}

    @contextmanager
    def setting(self, **values: Any) -> Iterator[None]:
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)
