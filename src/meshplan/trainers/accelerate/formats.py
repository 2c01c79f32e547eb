"""Accelerate's YAML, on its own or behind `accelerate launch`."""

import re
from itertools import pairwise
from typing import Any

from meshplan.errors import InputError
from meshplan.launch_files import scripts
from meshplan.launch_files.config_format import (
    ConfigFormat,
    Draft,
    Exporter,
    Invocation,
    Reading,
    batch_of,
    data_parallel,
)
from meshplan.launch_files.options import Options, Settings, flattened
from meshplan.spec.job import Job
from meshplan.trainers.deepspeed import formats as deepspeed
from meshplan.trainers.transformers import arguments as hugging_face
from meshplan.trainers.transformers.arguments import ACCUMULATION, CHECKPOINTING, MICRO_BATCH

CONFIG = "accelerate.yaml"
_KIND, _RESHARD, _RECOMPUTE = (
    "distributed_type",
    "fsdp_reshard_after_forward",
    "fsdp_activation_checkpointing",
)
_SIZES = {name: f"parallelism_config_{name}_size" for name in ("dp_replicate", "dp_shard", "tp", "cp")}
# By FSDP2's switch, and FSDP1's names and numbers: the ZeRO stage, and whether it shards within nodes.
_STRATEGIES = {
    **dict.fromkeys(("true", "FULL_SHARD", "1"), (3, False)),
    **dict.fromkeys(("false", "SHARD_GRAD_OP", "2"), (2, False)),
    **dict.fromkeys(("NO_SHARD", "3"), (0, False)),
    **dict.fromkeys(("HYBRID_SHARD", "4"), (3, True)),
    **dict.fromkeys(("HYBRID_SHARD_ZERO2", "5"), (2, True)),
}
_PRECISIONS = {"no": None, "false": None, "bf16": "bf16", "fp16": "fp16", "fp8": "fp8"}
_HARMLESS = re.compile(
    hugging_face.HARMLESS
    + r"|^(compute-environment|debug|downcast|enable-cpu|machine-rank|main-|num-|rdzv|tpu-|gpu-ids)"
    r"|^(same-network|use-cpu)"
    r"|^fsdp-(version|auto-wrap|state-dict|cpu-ram|sync-module|use-orig|transformer-layer|min-num|\w+ward-prefetch)"
    r"|^(config-file|backend|dynamo-(mode|use)|multi-gpu|gradient-clipping|zero3-|deepspeed-(multinode|hostfile))"
)


def _shard(job: Job) -> int:
    return job.layout.shard if job.layout.zero else 1


def layout_settings(job: Job) -> Settings:
    layout, shard = job.layout, _shard(job)
    sharded, full = shard * layout.cp > 1, layout.recompute == "full"
    sizes = {"dp_replicate": layout.dp // shard, "dp_shard": shard, "tp": layout.tp, "cp": layout.cp}
    return {
        _KIND: "FSDP" if sharded else "MULTI_GPU" if job.cluster.chips > 1 else "NO",
        _RESHARD: layout.zero == 3 if sharded else None,
        _RECOMPUTE: full if sharded else None,
        **{key: sizes[name] if sharded else None for name, key in _SIZES.items()},
        MICRO_BATCH: layout.micro_batch,
        ACCUMULATION: job.microbatches,
        CHECKPOINTING: (full and not sharded) or None,
    }


def write(job: Job) -> Draft:
    import yaml

    settings, (nodes, _), precision = layout_settings(job), scripts.nodes_of(job), job.workload.precision
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        _KIND: settings[_KIND],
        "num_machines": nodes,
        "num_processes": job.cluster.chips,
        "mixed_precision": "no" if precision == "fp32" else precision,
        **({"fp8_config": {"backend": "AO"}} if precision == "fp8" else {}),
        **({"dynamo_config": {"dynamo_backend": "INDUCTOR"}} if job.stack.compile else {}),
    }
    if settings[_KIND] == "FSDP":
        wrapping = {"fsdp_version": 2, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
        config["fsdp_config"] = wrapping | {key: settings[key] for key in (_RESHARD, _RECOMPUTE)}
        config["parallelism_config"] = {key: settings[key] for key in _SIZES.values()}
    rank = '--machine_rank "${NODE_RANK:-${SLURM_NODEID:-0}}"'
    place = f' {rank} --main_process_ip "$MASTER_ADDR" --main_process_port {scripts.PORT}' * (nodes > 1)
    launcher = Draft(
        command=[f'accelerate launch --config_file "$HERE/{CONFIG}"{place}'],
        files={CONFIG: yaml.safe_dump(config, sort_keys=False)},
        supply={"NODE_RANK": "this node's number from 0 (default: Slurm's)"} if nodes > 1 else {},
        notes=['For tp, your script must load the model with tp_plan="auto".'] * (job.layout.tp > 1),
    )
    return hugging_face.with_script(job, launcher, settings)


def _gather(call: Invocation) -> tuple[Options, dict[Any, Any]]:
    """The launcher merges its sections into one list of options, over which its flags win."""
    flags, options = Options(), Options()
    launch = next((at for at, word in enumerate(call.words) if word == "launch"), 0)
    flags.add_flags([word for word in call.words[launch:] if not word.endswith(".py")])
    path = flags.peek("--config_file")
    document = call.document or (call.open_document(path) if path else {})
    for name, value in flattened(document):
        is_off = value is False and name.endswith(("offload_params", "checkpointing_offload"))
        if not (name.startswith("deepspeed_config.") or is_off):
            options.add_document({name.rpartition(".")[2]: value})
    options.absorb(flags)
    return options, document


def _read_sharding(options: Options, dp: int, node: int) -> dict[str, int]:
    options.accept(_RESHARD, "fsdp_sharding_strategy")
    strategy = options.choice("fsdp_sharding_strategy", _STRATEGIES) or options.choice(_RESHARD, _STRATEGIES)
    zero, within_nodes = strategy or (3, False)
    copies, shard = options.whole(_SIZES["dp_replicate"]) or 1, options.whole(_SIZES["dp_shard"])
    if shard and shard * copies not in (1, dp):
        raise InputError(
            f"{_SIZES['dp_shard']} {shard} × {copies} replicas is not dp {dp}. Correct it, or --chips."
        )
    return {"zero": zero, "shard": min(node, dp) if within_nodes else dp // copies or 1}


def read(call: Invocation) -> Reading:
    (options, document), given, notes = _gather(call), call.given, list[str]()
    kinds = {name: name for name in ("FSDP", "DEEPSPEED", "MULTI_GPU", "NO")} | {"false": "NO"}
    flagged = [kind for kind in ("FSDP", "DEEPSPEED") if options.present(f"--use_{kind.lower()}")]
    kind = (options.choice(_KIND, kinds), *flagged)[-1]
    if kind is None and document:
        raise InputError(f"{_KIND} is empty. Use FSDP, DEEPSPEED or MULTI_GPU.")
    stated = (
        options.whole("num_processes", least=-1, flag="--chips") if not isinstance(call.chips, int) else None
    )
    chips, precision = (
        call.chip_count(stated if stated and stated > 0 else None),
        options.choice("mixed_precision", _PRECISIONS),
    )
    if kind == "DEEPSPEED":
        section = document.get("deepspeed_config")
        section = dict(section) if isinstance(section, dict) else {}
        path = section.pop("deepspeed_config_file", None) or options.text("--deepspeed_config_file")
        stage = {"zero_stage": options.text("--zero_stage")}
        deepspeed.add_config(options, section | (call.open_document(str(path)) if path else {}))
        deepspeed.add_config(options, stage)
        return deepspeed.reading_of(call, options, chips, precision)
    tp, cp = (options.whole(_SIZES[name]) or 1 for name in ("tp", "cp"))
    dp, node = data_parallel(chips, tp * cp), chips // (options.whole("num_machines") or 1) or 1
    micro_batch = options.count(MICRO_BATCH, flag="--micro-batch", given=given.micro_batch)
    workload = hugging_face.read_workload(options, call, precision)
    workload["global_batch"] = batch_of(
        options, "", given, dp * micro_batch * (options.whole(ACCUMULATION) or 1)
    )
    layout = {
        "tp": tp,
        "cp": cp,
        "etp": tp,
        "sp": False,
        **(_read_sharding(options, dp, node) if kind == "FSDP" else {"zero": 0}),
        "micro_batch": micro_batch,
        "recompute": hugging_face.read_recompute(options, call, notes, configured=options.truth(_RECOMPUTE)),
    }
    options.set_defaults(
        {_SIZES["dp_shard"]: dp, _RECOMPUTE: False}
        | {_SIZES[name]: 1 for name in ("dp_replicate", "tp", "cp")}
    )
    compiled = (options.text("dynamo_backend") or "no").lower() not in ("no", "false")
    stack = {"compile": options.truth("--torch_compile") or compiled}
    return Reading(
        hugging_face.read_model(options, call), {"chips": chips}, workload, layout, stack, options, notes
    )


def _recognises(words: list[str], document: dict[Any, Any]) -> bool:
    names = [word.rpartition("/")[2] for word in words]
    return _KIND in document or ("accelerate", "launch") in pairwise(names)


FORMATS = (
    ConfigFormat(
        "Accelerate",
        "accelerate",
        _recognises,
        read,
        lambda job, _: layout_settings(job),
        _HARMLESS,
        priority=10,
    ),
)
EXPORTER = Exporter(hugging_face.lacks, write)
