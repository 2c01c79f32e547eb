"""What a kernel, an operator or a process group is for, told by its name."""

import re
from enum import IntEnum
from functools import lru_cache


class Work(IntEnum):
    MATMUL = 0
    ATTENTION = 1
    SOFTMAX = 2  # apart from the loss, only unfused attention and routers have one of their own
    OTHER = 3
    TRAFFIC = 4


# In order, since the names of attention kernels can also hold `cutlass` and `gemm`.
_KERNELS = (
    (re.compile(r"nccl|rccl|(?:deep_ep|dpsk::ep)::(?:inter|intra)node|hybrid_ep::"), Work.TRAFFIC),
    (re.compile(r"flash|fmha|attn_fwd|attn_bwd|_sdpa|flex_attention|aiter::mha"), Work.ATTENTION),
    (re.compile(r"gemm|nvjet|cijk_|matmul|xmma"), Work.MATMUL),
    (re.compile(r"^(?!.*(?:log_?softmax|cross_?entropy)).*softmax"), Work.SOFTMAX),
)
_OPERATORS = (
    (re.compile(r"^aten::_scaled_dot_product_(?:flash|efficient|cudnn)"), Work.ATTENTION),
    (re.compile(r"^aten::(?:add|b|badd|_scaled_|_grouped_)?b?mm$"), Work.MATMUL),
    (re.compile(r"^aten::_softmax"), Work.SOFTMAX),
    (re.compile(r"^(?!autograd|torch::|_?c10d)[a-z_]+::"), Work.OTHER),  # the others may wait for a peer
)
# Megatron's and DeviceMesh's names for their groups.
_GROUPS = (
    (re.compile(r"expert.*data|dp_mod_ep|efsdp|expert_(?:shard|replicate)"), "dp"),
    (re.compile(r"pipeline|(?<![a-z])pp\b|embedding|_stages"), "pp"),
    (re.compile(r"data_parallel|(?<![a-z])(?:dp|fsdp)(?![a-z])"), "dp"),
    (re.compile(r"expert.*model|(?<![a-z])ep\b"), "ep"),
    (re.compile(r"tensor|(?<![a-z])e?tp\b"), "tp"),
    (re.compile(r"context|(?<![a-z])cp\b"), "cp"),
)
_COLLECTIVES = ("allreduce", "allgather", "reducescatter", "alltoall", "send", "recv")
_ELEMENT_BYTES = {"float": 4, "int": 4, "double": 8, "long": 8, "half": 2, "bfloat16": 2, "short": 2}


@lru_cache(maxsize=8192)
def kernel_work(name: str) -> Work:
    lower = name[:2000].lower()
    return next((work for pattern, work in _KERNELS if pattern.search(lower)), Work.OTHER)


@lru_cache(maxsize=8192)
def operator_work(name: str) -> Work | None:
    """For a run on the CPU, whose operators stand in for kernels."""
    return next((work for pattern, work in _OPERATORS if pattern.search(name)), None)


def group_role(description: str) -> str | None:
    """dp, tp, cp, ep or pp."""
    return next((role for pattern, role in _GROUPS if pattern.search(description[:200].lower())), None)


def collective_kind(name: str) -> str | None:
    squeezed = name[:200].lower().replace("_", "")
    return next((kind for kind in _COLLECTIVES if kind in squeezed), None)


def element_bytes(dtype: str) -> int:
    return _ELEMENT_BYTES.get(dtype.lower(), 1)
