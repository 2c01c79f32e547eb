"""Degrees, sharding and overlap as Megatron's flags, and back."""

from typing import Any

from meshplan.catalog.hardware import chip_of
from meshplan.errors import InputError
from meshplan.launch_files.options import Options, Settings
from meshplan.spec.job import Job
from meshplan.trainers.megatron import chips
from meshplan.trainers.megatron.stages import stage_settings

DEGREES = {
    "tp": "--tensor-model-parallel-size",
    "cp": "--context-parallel-size",
    "pp": "--pipeline-model-parallel-size",
    "ep": "--expert-model-parallel-size",
}
ETP, COPIES = "--expert-tensor-parallel-size", "--num-distributed-optimizer-instances"
CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_STRATEGY = "--data-parallel-sharding-strategy"
_STRATEGIES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_FSDP_ONLY = ("--use-megatron-fsdp", "--use-custom-fsdp", "--use-torch-fsdp2", _STRATEGY)


def layout_settings(job: Job) -> Settings:
    layout, overlap, fsdp = job.layout, job.stack.dp_overlap, job.layout.zero >= 2
    overlaps_tp = job.stack.tp_overlap and layout.tp > 1
    settings: Settings = {
        **{flag: getattr(layout, name) for name, flag in DEGREES.items() if name != "ep" or job.model.moe},
        ETP: layout.etp if job.model.moe else None,
        "--sequence-parallel": layout.sp and layout.tp > 1,
        "--tp-comm-overlap": overlaps_tp,
        **stage_settings(job),
        "--micro-batch-size": layout.micro_batch,
        "--global-batch-size": job.workload.global_batch,
        "--use-distributed-optimizer": layout.zero > 0,
        COPIES: layout.zero > 0 and layout.shard < layout.dp and layout.dp // layout.shard,
        **dict.fromkeys(_FSDP_ONLY),
        "--overlap-grad-reduce": overlap,
        "--overlap-param-gather": overlap and layout.zero > 0,
        # One CUDA queue starts tp's collectives before their GEMMs. FSDP and expert overlap need several.
        CONNECTIONS: 32 if job.recipe.ep_overlap else None if fsdp else 1,
    }
    if overlaps_tp and not chips.has_multicast(chip_of(job.cluster)):
        settings["UB_SKIPMC"] = 1  # Transformer Engine, module/base.py
    if fsdp:
        strategy = list(_STRATEGIES)[layout.zero]
        settings |= {"--use-megatron-fsdp": True, _STRATEGY: strategy, "--ckpt-format": "fsdp_dtensor"}
    return settings


def read_sharding(options: Options, dp: int) -> dict[str, Any]:
    zero = int(options.present("--use-distributed-optimizer") or options.peek("--optimizer") == "dist_muon")
    strategy = options.choice(_STRATEGY, _STRATEGIES)
    if options.present("--use-megatron-fsdp") or options.present("--use-custom-fsdp"):
        zero = 3 if strategy is None else strategy
    if options.present("--use-torch-fsdp2"):
        zero = 2 if options.present("--torch-fsdp2-no-reshard-after-forward") else 3
    copies = options.whole(COPIES) or 1
    if dp % copies:
        raise InputError(f"{COPIES} is {copies}, which does not divide dp {dp}. Use one that does.")
    return {"zero": zero, "shard": dp // copies}
