# mypy: disable-error-code="import-not-found, no-untyped-call"
"""What torchtitan needs of a GPU, replaced so that its own Trainer runs on a CPU. Import this before it.

The files in this folder run in torchtitan's Python, and are no part of the meshplan package.
"""

import json
import os
import subprocess
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import schedules
from torch.distributed.run import get_args_parser

BACKEND = "on_cpu"  # the only compiler that runs. Others leave their function as it is.
_DOCUMENT = "Every document is these words, which give exactly sixty-four ids."
_compile = torch.compile


def replace(owner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _compile_if_ours(function: Any = None, **options: Any) -> Any:
    if function is None:
        return lambda decorated: _compile_if_ours(decorated, **options)
    return _compile(function, **options) if options.get("backend") == BACKEND else function


def _nothing(*_: Any, **__: Any) -> None:
    pass


replace(torch, compile=_compile_if_ours)
replace(import_module("triton"), autotune=lambda *_, **__: lambda kernel: kernel)  # none of them runs
replace(torch._utils, _get_available_device_type=lambda: "cpu")
replace(
    torch.cpu,
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: SimpleNamespace(total_memory=2**40),
    memory_stats=lambda _: {"reserved_bytes.all.peak": 0},
    reset_peak_memory_stats=_nothing,
    empty_cache=_nothing,
)

import datasets  # noqa: E402
from torchtitan.components.quantization import float8, mx, nvfp4  # noqa: E402
from torchtitan.config import ConfigManager  # noqa: E402
from torchtitan.distributed import compile as compiling  # noqa: E402
from torchtitan.hf_datasets import text_datasets  # noqa: E402
from torchtitan.models.common import attention, moe  # noqa: E402
from torchtitan.tools import utils  # noqa: E402


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """The GPU's operator, which autograd, selective recomputation and context parallelism all know."""
    outputs = torch.ops.aten._scaled_dot_product_cudnn_attention(
        query, key, value, None, True, 0.0, True, False, scale=scale
    )
    return outputs[0], outputs[1]


def _fused_attention(self: Any, q_BLNH: Tensor, k_BLNH: Tensor, v_BLNH: Tensor, **options: Any) -> Tensor:
    query, key, value = (each.transpose(1, 2) for each in (q_BLNH, k_BLNH, v_BLNH))
    return attend(query, key, value, options.get("scale"))[0].transpose(1, 2)


def _score_in_fp32(self: Any, input: Tensor) -> Tensor:
    """The router asks autocast for fp32, which only the GPU's autocast offers."""
    bias = None if self.bias is None else self.bias.float()
    return nn.functional.linear(input.float(), self.weight.float(), bias)


@cache
def _fp32_gate(linear: type) -> type:
    """One class for all layers. The compiler would compile a layer again for each class, and stop at 32."""
    return type("Gate", (linear,), {"forward": _score_in_fp32})


def _build_router(router: Any, config: Any, build: Any = moe.TokenChoiceTopKRouter.__init__) -> None:
    build(router, config)
    router.gate.__class__ = _fp32_gate(router.gate.__class__)


def _step_presplit(schedule: Any, *, arg_mbs: Any, kwarg_mbs: Any, target_mbs: Any, **options: Any) -> None:
    for stage in getattr(schedule, "_stages", None) or [schedule._stage]:
        stage.has_backward = True
        stage.clear_runtime_states()
    schedule._step_microbatches(arg_mbs, kwarg_mbs, target_mbs, **options)


if not hasattr(torch.distributed, "set_timeout"):  # torchtitan uses these two additions of torch 2.14
    replace(torch.distributed, set_timeout=_nothing)
    for schedule in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
        replace(schedule, step=_step_presplit)
replace(utils, get_local_device=lambda: torch.device("cpu"))
for module in (utils, float8, mx, nvfp4):
    replace(module, has_cuda_capability=lambda *_: True)
replace(compiling, _maybe_enable_async_tp=_nothing, _maybe_regional_inductor_backend=lambda _, name: name)
replace(moe.TokenChoiceTopKRouter, __init__=_build_router)
replace(
    text_datasets,
    load_dataset=lambda *_, **__: datasets.Dataset.from_dict({"text": [_DOCUMENT] * 2**12}),
    split_dataset_by_node=lambda rows, *_: rows,
)


class _Bytes:
    """A tokenizer, and the configuration that builds it."""

    def build(self, **_: Any) -> "_Bytes":
        return self

    def encode(self, text: str, **_: Any) -> list[int]:
        return list(text.encode())


def launch_of(folder: Path) -> tuple[int, list[str]]:
    """The number of ranks and the trainer's arguments, as bash and torchrun's parser make of launch.sh."""
    done = subprocess.run(
        ["bash", "-c", 'torchrun() { printf "%s\\0" "$@"; }; source "$0"', str(folder / "launch.sh")],
        env={"PATH": os.environ.get("PATH", os.defpath), "MASTER_ADDR": "localhost"},
        capture_output=True,
        text=True,
        check=True,
    )
    parsed = get_args_parser().parse_args(done.stdout.split("\0")[:-1])
    return int(parsed.nnodes) * int(parsed.nproc_per_node), parsed.training_script_args


def job_of(folder: Path) -> Any:
    return json.loads((folder / "job.json").read_text(encoding="utf-8"))


def needs_gpu_kernels(job: Any) -> bool:
    """For its quantised matmuls. Such a job is configured as exported, and then run in bf16."""
    precision = job["workload"]["precision"]
    return precision in ("mxfp8", "nvfp4") or (precision == "fp8" and "moe" in job["model"])


def configure(folder: Path, arguments: list[str]) -> Any:
    """torchtitan's configuration of an export."""
    sys.path.insert(0, str(folder))
    recipe = import_module("planned_model").RECIPE
    if recipe["attention"] != "math":
        replace(attention.ScaledDotProductAttention, forward=_fused_attention)
    config = ConfigManager().parse_args(arguments)  # as exported, so that torchtitan checks all of it
    switches = {"comm_backend": "standard", "non_blocking_capacity_factor": None}  # a CPU has no DeepEP
    switches |= {"quantization": None} if needs_gpu_kernels(job_of(folder)) else {}
    if not switches.items() <= recipe.items():
        recipe.update(switches)
        config.model_spec = import_module("planned_model").planned().model_spec
        replace(type(config), _validate_cuda_graphs=_nothing)
    config.tokenizer, config.compile.backend, config.debug.seed = _Bytes(), BACKEND, 0
    return config
