# mypy: disable-error-code="import-not-found, no-untyped-call"
"""Stand-ins for kernels that only GPUs have. Each keeps and returns tensors of the real one's sizes."""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any
from unittest.mock import MagicMock, patch

import torch
import trl.kernels.chunked_logprob as chunked
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

FUSED_ATTENTION = "fused_stand_in"


class _FlashAttention(torch.autograd.Function):
    """It keeps its inputs, its output and one statistic a query."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        batch, heads, length, _ = query.shape
        output = query.new_empty(batch, length, heads, value.size(-1)).transpose(1, 2)
        statistic = query.new_empty(batch, heads, length, dtype=torch.float32)
        context.save_for_backward(query, key, value, output, statistic, bias)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return *(torch.empty_like(each) for each in context.saved_tensors[:3]), None


class _Int8Matmul(torch.autograd.Function):
    """With frozen weights, the GPU's version saves nothing. The CPU's keeps its input."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, *_: Any) -> Tensor:
        context.shape = weight.shape
        return inputs.new_empty(*inputs.shape[:-1], weight.size(0))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return gradient @ gradient.new_empty(context.shape), None, None, None, None


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **_: Any) -> Tensor:
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else value.dtype
    bias = None if attn_mask is None else attn_mask.to(dtype)
    output: Tensor = _FlashAttention.apply(query.to(dtype), key.to(dtype), value.to(dtype), bias)
    return output


def _attend_unmasked(_: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, **___: Any) -> Any:
    """FlashAttention and FlexAttention take windows and documents without a mask."""
    return _attend(query, key, value).transpose(1, 2), None


def _autocast_as_on_cuda() -> None:
    """CUDA's autocast runs these in fp32, and libraries ask about it without naming a device."""

    def in_fp32(function: Any) -> Any:
        def run(tensor: Tensor, *arguments: Any, **keywords: Any) -> Any:
            if torch.is_autocast_enabled("cpu") and not keywords.get("dtype"):
                tensor, *rest = (
                    each.float() if isinstance(each, Tensor) else each for each in (tensor, *arguments)
                )
                return function(tensor, *rest, **keywords)
            return function(tensor, *arguments, **keywords)

        return run

    is_enabled = torch.is_autocast_enabled
    patch.object(torch, "is_autocast_enabled", lambda device_type="cpu": is_enabled(device_type)).start()
    for owner, name in ((functional, "layer_norm"), (functional, "softmax"), (torch, "pow")):
        patch.object(owner, name, in_fp32(getattr(owner, name))).start()


class _Kernel:
    """A Triton kernel that does nothing. Its caller has allocated all that it would write."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __call__(self, *_: Any, **__: Any) -> "_Kernel":
        return self

    def __getitem__(self, grid: Any) -> "_Kernel":
        return self


def import_liger_without_triton() -> None:
    triton = MagicMock(__spec__=None, __version__="3.9.0", jit=_Kernel, autotune=_Kernel)
    triton.next_power_of_2 = lambda number: 1 << (number - 1).bit_length()
    triton.cdiv = lambda number, divisor: -(-number // divisor)
    inner = (
        "language",
        "language.math",
        "language.extra.libdevice",
        "runtime.jit",
        "tools.tensor_descriptor",
    )
    modules: dict[str, ModuleType] = {f"triton.{name}": MagicMock(__spec__=None) for name in inner}
    modules["triton"] = triton
    real = {name: sys.modules.pop(name) for name in modules if name in sys.modules}
    import_module("torch._inductor.codecache")  # torch must not take the stand-in for Triton
    sys.modules |= modules
    try:
        import_module("liger_kernel.transformers.monkey_patch")
        available = import_module("liger_kernel.backends.dispatch").available_impls
        for name in ("rope", "rms_norm", "layer_norm", "swiglu", "geglu"):
            available(name)
        capability = import_module("liger_kernel.backends.capability").Capability
        capability._evaluate = lambda self, device=None: (list(self.modules) == ["triton"], "no GPU")
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules |= real


def install() -> None:
    patch.object(functional, "scaled_dot_product_attention", _attend).start()
    AttentionInterface.register(FUSED_ATTENTION, _attend_unmasked)
    # On a GPU, TRL's loss works on each tile in place.
    chunked._forward_tile = chunked._backward_tile = chunked._addmm_fp32 = _Kernel()
    _autocast_as_on_cuda()
    if find_spec("bitsandbytes"):
        patch("bitsandbytes.autograd._functions.MatMul8bitFp", _Int8Matmul).start()
