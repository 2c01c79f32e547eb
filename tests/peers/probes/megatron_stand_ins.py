"""A CPU in place of a GPU, and plain PyTorch in place of the kernels of Transformer Engine and the like.

The stand-ins keep each kernel's shapes and parameters. All that is built from them is Megatron's own code.
"""

import contextlib
import importlib
import inspect
import sys
import typing
from unittest.mock import MagicMock

import torch
import typing_extensions
from torch.nn import functional

typing.override = typing_extensions.override

import megatron.training.training  # noqa: E402, F401
from megatron.core import tensor_parallel  # noqa: E402
from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider  # noqa: E402
from megatron.core.models.hybrid import hybrid_layer_specs  # noqa: E402
from megatron.core.optimizer import emerging_optimizers  # noqa: E402
from megatron.core.ssm import mamba_mixer  # noqa: E402


class OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return arguments[0]
        if function is torch.Tensor.type and len(arguments) == 1:
            return function(*arguments).replace("torch.", "torch.cuda.")
        if function == torch.Tensor.is_cuda.__get__:
            return True
        if function is torch.device and str(arguments[0]).startswith("cuda"):
            return torch.device("cpu")
        keywords.pop("pin_memory", None)
        if str(keywords.get("device")).startswith("cuda"):
            keywords["device"] = "cpu"
        if function is torch.Tensor.to:
            arguments = [
                "cpu" if isinstance(each, str | torch.device) and "cuda" in str(each) else each
                for each in arguments
            ]
        return function(*arguments, **keywords)


def _known(function, keywords):
    return {key: value for key, value in keywords.items() if key in inspect.signature(function).parameters}


class Norm(torch.nn.Module):
    def __init__(self, config, hidden_size, eps=1e-5, has_residual=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        self.bias = torch.nn.Parameter(self.weight * 0) if config.normalization == "LayerNorm" else None
        for parameter in self.parameters():
            parameter.sequence_parallel = config.sequence_parallel

    def forward(self, inputs):
        return functional.layer_norm(inputs, self.weight.shape, self.weight, self.bias)


class Column(tensor_parallel.ColumnParallelLinear):
    def __init__(self, *sizes, **keywords):
        super().__init__(*sizes, **_known(tensor_parallel.ColumnParallelLinear.__init__, keywords))


class Row(tensor_parallel.RowParallelLinear):
    def __init__(self, *sizes, **keywords):
        super().__init__(*sizes, **_known(tensor_parallel.RowParallelLinear.__init__, keywords))

    def forward(self, inputs):
        outputs, bias = super().forward(inputs)
        return outputs.clone(), bias


class NormedColumn(Column):
    def __init__(self, input_size, output_size, **keywords):
        super().__init__(input_size, output_size, **keywords)
        self.norm = Norm(keywords["config"], input_size)

    def forward(self, inputs):
        return super().forward(self.norm(inputs))


class Whole(torch.nn.Linear):
    def __init__(self, input_size, output_size, *, config, bias, **_):
        super().__init__(input_size, output_size, bias, dtype=config.params_dtype)

    def forward(self, inputs):
        return super().forward(inputs), None

    def backward_dw(self):
        pass


class Grouped(torch.nn.Module):
    split = None

    def __init__(self, experts, input_size, output_size, *, config, bias, skip_bias_add, **_):
        super().__init__()
        sizes, self.skips_bias = [output_size, input_size], skip_bias_add
        sizes[self.split] //= config.expert_tensor_parallel_size
        shapes = {"weight": sizes} | ({"bias": sizes[:1]} if bias else {})
        for expert in range(experts):
            for name, shape in shapes.items():
                parameter = torch.nn.Parameter(torch.zeros(shape, dtype=config.params_dtype))
                parameter.allreduce = config.expert_model_parallel_size == 1
                self.register_parameter(f"{name}{expert}", parameter)

    def forward(self, inputs, counts):
        weights = [getattr(self, f"weight{at}") for at in range(len(counts))]
        biases = [getattr(self, f"bias{at}", None) for at in range(len(counts))]
        added = [None] * len(counts) if self.skips_bias else biases
        outputs = torch.cat(list(map(functional.linear, inputs.split(list(counts)), weights, added)))
        return outputs, biases if self.skips_bias and biases[0] is not None else None


class GroupedColumn(Grouped):
    split = 0


class GroupedRow(Grouped):
    split = 1


class Attention(torch.nn.Module):
    def __init__(self, config, **_):
        super().__init__()
        heads = config.num_attention_heads // config.tensor_model_parallel_size
        self.sinks = torch.nn.Parameter(torch.zeros(heads)) if config.softmax_type == "learnable" else None

    def forward(self, query, key, value, *_, **__):
        heads_first = (each.permute(1, 2, 0, 3).float() for each in (query, key, value))
        mixed = functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
        mixed = mixed.permute(2, 0, 1, 3).flatten(2) + (0 if self.sinks is None else self.sinks.sum())
        return mixed.to(query.dtype)


class GatedNorm(torch.nn.RMSNorm):
    def __init__(self, size, dtype=None, **_):
        super().__init__(size, dtype=dtype)


def _touching(kept, *others):
    """`kept`, with gradients that reach all the others."""
    return kept + sum(each.sum() for each in others if torch.is_tensor(each)).to(kept.dtype) * 0


def _scan(inputs, *weights, headdim, **keywords):
    return _touching(inputs[..., : weights[-1].numel() * headdim], *weights, keywords["D"])


class Orthogonalised(torch.optim.SGD):
    def __init__(self, groups, **_):
        super().__init__(groups, lr=1e-3, momentum=0.9)


def _answer_with_zeros():
    """Fake ranks send nothing, and cannot exchange pieces of different sizes."""
    distributed, done = torch.distributed, MagicMock()

    def received(*buffers):
        for buffer in buffers:
            buffer.detach().zero_()
        return done

    def exchange(operations):
        return [received(*[each.tensor] * (each.op is distributed.irecv)) for each in operations]

    def gather(pieces, own, *_, **__):
        for piece in pieces:
            piece.detach().copy_(own.detach() if piece.shape == own.shape else torch.zeros(()))
        return done

    distributed.all_gather = gather
    distributed.broadcast_object_list = lambda *_, **__: None
    distributed.all_to_all_single = lambda output, *_, **__: received(output)
    distributed.batch_isend_irecv = exchange
    distributed.irecv = lambda tensor, *_, **__: received(tensor)
    distributed.distributed_c10d._check_op = lambda _: None


_REPLACED = {
    "TENorm": Norm,
    "LayerNormImpl": Norm,
    "TELinear": Whole,
    "TEColumnParallelLinear": Column,
    "TERowParallelLinear": Row,
    "TELayerNormColumnParallelLinear": NormedColumn,
    "TEColumnParallelGroupedLinear": GroupedColumn,
    "TERowParallelGroupedLinear": GroupedRow,
    "TEDotProductAttention": Attention,
    "TESpecProvider": TESpecProvider,
    "ExtendedRMSNorm": GatedNorm,
    "mamba_split_conv1d_scan_combined": _scan,
    "chunk_gated_delta_rule": lambda q, k, v, **more: (_touching(v, q, k, *more.values()), None),
    "causal_conv1d": lambda x, **more: (_touching(x, *more.values()), None),
    "l2norm": lambda inputs: inputs,
    "hadamard_transform": lambda inputs, scale: inputs * scale,
    "_validate_dsa_kernel_backend_dependencies": lambda backend: None,
    "get_cuda_rng_tracker": lambda *_, **__: MagicMock(fork=lambda *_: contextlib.nullcontext()),
    "_get_cuda_rng_state": lambda *_, **__: None,
    "_set_cuda_rng_state": lambda *_, **__: None,
    "_load_rng_state_dict": lambda *_: None,
    "_get_rng_state_dict": dict,
    "validate_uneven_dtensor": lambda *_: None,  # it asks the other ranks for their pieces
    "get_device_arch_version": lambda: 9,
    **dict.fromkeys(("HAVE_MAMBA_SSM", "HAVE_FLA", "HAVE_EMERGING_OPTIMIZERS"), True),
}
_WITH_ENGINE = (
    "gpt_layer_specs",
    "moe_module_specs",
    "moe_layer",
    "experimental_attention_variant_module_specs",
)
_ASKS_VERSIONS = ("transformer_config", "arguments", "transformer_engine_spec_provider", *_WITH_ENGINE)


def install():
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron."):
            vars(module).update({key: value for key, value in _REPLACED.items() if key in vars(module)})
            if name.endswith(_WITH_ENGINE):
                vars(module).update(HAVE_TE=True, TESpecProvider=TESpecProvider)
            if name.endswith(_ASKS_VERSIONS):
                module.is_te_min_version = lambda *_, **__: True
    tensor_parallel.random.FP8GlobalStateManager = MagicMock(is_fp8_enabled=lambda: False)
    tensor_parallel.random.activation_recompute_forward = lambda **_: contextlib.nullcontext()
    tensor_parallel.random.fp8_autocast = lambda **_: contextlib.nullcontext()
    _answer_with_zeros()
    importlib.reload(hybrid_layer_specs)
    mamba_mixer.MAMBA_HAS_STATE_DTYPE = False
    for name in ("muon", "lion"):
        entry = emerging_optimizers.EmergingOptimizerEntry(Orthogonalised, config_to_kwargs=lambda *_: {})
        emerging_optimizers._EMERGING_OPTIMIZERS[name] = entry
    cuda = torch.cuda
    cuda.current_device = lambda: "cpu"
    cuda.get_device_capability = lambda *_: (9, 0)
    for name in ("Stream", "Event", "current_stream", "default_stream", "synchronize", "set_stream", "nvtx"):
        setattr(cuda, name, MagicMock())
    torch.Tensor.record_stream = lambda *_: None
    cuda.stream = lambda *_: contextlib.nullcontext()
    for name in ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"):
        setattr(cuda, name, lambda *_: 0)
