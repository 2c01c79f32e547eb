# mypy: disable-error-code="no-untyped-call"
"""Real CPU tensors whose arithmetic is skipped, so that a model of any size takes a step in seconds.

Large tensors are allocated and never touched, which costs address space and no memory. Unlike fake tensors,
they let the Trainer's own loop run: token ids, masks and counters are computed, and `.item()` works.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

_SMALL, _LARGE = 64, 2**24  # elements, of numbers and of indices or masks
_EXACT_TYPES = (torch.int64, torch.int32, torch.bool)
_NO_ARITHMETIC = (
    "empty",
    "new_empty",
    "_unsafe_view",
    "unsafe_split",
    "set_",
    "resize_",
    "_local_scalar_dense",
    "_wrap_tensor_autograd",
    "wait_tensor",
)
_FILLING = ("zeros", "ones", "full", "rand", "new_zeros", "new_ones", "new_full")


def _is_hollow(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.is_meta:
        return False
    return value.numel() > (_LARGE if value.dtype in _EXACT_TYPES else _SMALL)


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _allocated(shape: Any) -> Any:
    if not isinstance(shape, Tensor):
        return shape
    tensor = torch.empty_strided(shape.shape, shape.stride(), dtype=shape.dtype, device="cpu")
    return tensor if _is_hollow(tensor) else tensor.zero_()


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else (type(value), value)


class Hollow(TorchDispatchMode):
    """Skips the arithmetic, and counts the bytes that are alive."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0
        self.sizes: dict[int, int] = {}
        self._shapes: dict[Any, Any] = {}

    @contextmanager
    def counting(self) -> Iterator[None]:
        from torch.distributed.tensor._sharding_prop import ShardingPropagator

        resize, propagate = UntypedStorage.resize_, ShardingPropagator._propagate_tensor_meta_non_cached

        def resize_and_count(storage: UntypedStorage, size: int) -> None:  # how FSDP frees gathered weights
            resize(storage, size)
            self.hold(storage)

        def propagate_uncounted(*arguments: Any) -> Any:  # on scratch tensors that no rank holds
            with _disable_current_modes():
                return propagate(*arguments)

        with (
            patch.object(UntypedStorage, "resize_", resize_and_count),
            patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", propagate_uncounted),
            self,
        ):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(
            kind is not Tensor and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types
        ):
            return NotImplemented  # DTensor and the like come back with their local tensors
        if func.is_view:
            return func(*args, **kwargs or {})
        result = self._run(func, args, kwargs or {})
        for each in result if isinstance(result, list | tuple) else [result]:
            if type(each) in (Tensor, torch.nn.Parameter) and not each.is_meta:
                self.hold(each.untyped_storage())
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        space, _, name = func._schema.name.partition("::")
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        on_meta = any(each.is_meta for each in inputs) or kwargs.get("device") == torch.device("meta")
        if (
            on_meta
            or name.startswith(_NO_ARITHMETIC)
            or not (name in _FILLING or any(map(_is_hollow, inputs)))
        ):
            return func(*args, **kwargs)
        if space == "c10d":
            return _collective(func, args, kwargs)
        if name == "all_gather_copy_in":  # FSDP's, which returns a view of its output
            return args[1].narrow(0, args[3] * args[4], args[3]), args[1]
        if all(each.alias_info for each in func._schema.returns):
            return _written(func, args, kwargs)
        key = func, _described(args), _described(list(kwargs.items()))
        if key not in self._shapes:
            self._shapes[key] = _shapes(func, args, kwargs, bool(inputs))
        result = tree_map(_allocated, self._shapes[key])
        if name == "topk":  # tokens are dealt round the experts
            result[1].copy_(torch.arange(result[1].numel()).view(result[1].shape) % args[0].size(-1))
        return result

    def hold(self, storage: UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()
        if key not in self.sizes:
            weakref.finalize(storage, self._release, key).atexit = False
        self.live_bytes += size - self.sizes.get(key, 0)
        self.sizes[key] = size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _release(self, key: int) -> None:
        self.live_bytes -= self.sizes.pop(key)


def _shapes(func: Any, args: Any, kwargs: dict[str, Any], has_inputs: bool) -> Any:
    if func is torch.ops.aten.index.Tensor:  # a mask's values decide the shape
        masks = [
            each.nonzero().unbind(1) if each is not None and each.dtype == torch.bool else [each]
            for each in args[1]
        ]
        args = args[0], [index for each in masks for index in each]
    return func(
        *tree_map(_on_meta, args), **tree_map(_on_meta, kwargs) | ({} if has_inputs else {"device": "meta"})
    )


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What an operator that works in place returns."""
    arguments = func._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    written = [given[each.name] for each in arguments if each.alias_info and each.name in given]
    count = len(func._schema.returns)
    return None if count == 0 else written[0] if count == 1 else tuple(written[:count])


def _collective(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The fake backend copies its inputs, so it gets empty ones."""
    originals: dict[int, Tensor] = {}

    def emptied(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        stand_in = value.new_empty(0)
        originals[id(stand_in)] = value
        return stand_in

    stand_ins = tree_map(emptied, args)
    return tree_map(lambda value: originals.get(id(value), value), func(*stand_ins, **kwargs))
