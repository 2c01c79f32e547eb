# mypy: disable-error-code="import-not-found, import-untyped, attr-defined, assignment"
"""Start an export's own script on a CPU, as one rank of its launch. This runs in the trainer's Python."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import accelerate.accelerator
import torch
import transformers.training_args
import trl.trainer.sft_trainer
from accelerate import DistributedType, PartialState
from accelerate.commands import launch
from accelerate.utils import launch as environments

_STAND_INS = r"""
record() { printf '%s\0' "$@"; printf '\0'; env -0; }
torchrun() { record "$@"; }
accelerate() { record "$@"; }
source "$0"
"""


def _expanded(export: Path, variables: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """The launcher's arguments and environment, as bash makes them."""
    given = {"PATH": os.environ["PATH"], "MASTER_ADDR": "127.0.0.1", **variables}
    command = ["bash", "-c", _STAND_INS, str(export / "launch.sh")]
    done = subprocess.run(command, env=given, capture_output=True, text=True, check=True)
    words, _, pairs = done.stdout.partition("\0\0")
    return words.split("\0"), dict(pair.split("=", 1) for pair in pairs.split("\0") if pair)


def script_arguments(export: Path, variables: dict[str, str]) -> tuple[list[str], int | None]:
    """The script's arguments, and how many ranks start. None is one process without a group.

    This process gets the environment that the launcher would give to a rank.
    """
    words, environment = _expanded(export, variables)
    os.environ.update(environment)
    if words[0] != "launch":
        ranks = int(words[words.index("--nnodes") + 1]) * int(words[words.index("--nproc_per_node") + 1])
        return words[words.index(str(export / "planned_train.py")) + 1 :], ranks
    environments.is_port_in_use = lambda port: False  # it would try to connect
    parsed, *_ = launch._validate_launch_command(launch.launch_command_parser().parse_args(words[1:]))
    if not (parsed.use_fsdp or parsed.multi_gpu):
        os.environ.update(environments.prepare_simple_launcher_cmd_env(parsed)[1])
        return parsed.training_script_args, None
    os.environ.update(environments.prepare_multi_gpu_env(parsed))
    return parsed.training_script_args, parsed.num_processes


def pass_for_a_gpu(rank: int, ranks: int | None, backend: str, store: Any) -> None:
    """Accelerate shards and mixes precision only on GPUs. The group starts when it would on those."""

    def join_group(*_: object) -> tuple[str, DistributedType]:
        if not torch.distributed.is_initialized():
            torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks or 1)
        return backend, DistributedType.MULTI_GPU

    os.environ |= {"ACCELERATE_TORCH_DEVICE": "cpu", "ACCELERATE_BYPASS_DEVICE_MAP": "true"}
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    accelerate.accelerator.is_bf16_available = lambda *_: True
    patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor).start()
    # TRL's offloading needs a GPU's streams. This is torch's own, which has none.
    trl.trainer.sft_trainer.get_act_offloading_ctx_manager = lambda model: torch.autograd.graph.save_on_cpu()
    if "deepspeed" in sys.modules:  # it would compile collectives of its own for CPUs
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
        sys.modules["deepspeed"].get_accelerator().is_fp16_supported = lambda: True
    if ranks:
        os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        os.environ |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        PartialState._prepare_backend = join_group
        PartialState.wait_for_everyone = lambda _: torch.distributed.barrier()


def script_of(export: Path) -> dict[str, Any]:
    """The globals of the export's script, which has not started training."""
    globals_: dict[str, Any] = runpy.run_path(str(export / "planned_train.py"))["build_trainer"].__globals__
    return globals_
