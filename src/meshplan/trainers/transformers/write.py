"""The files that launch a transformers model: one TRL script, behind Accelerate or DeepSpeed."""

import json
import shlex
from pathlib import Path
from typing import Any

from meshplan.catalog.models import model_source
from meshplan.launch_files import scripts
from meshplan.launch_files.config_format import Draft, Exporter
from meshplan.launch_files.options import Settings
from meshplan.spec.job import Job
from meshplan.trainers.accelerate import config as accelerate
from meshplan.trainers.deepspeed import config as deepspeed
from meshplan.trainers.presets import with_recipe
from meshplan.trainers.transformers import adapters
from meshplan.trainers.transformers.arguments import (
    ACCUMULATION,
    EXPERTS,
    LIGER,
    MICRO_BATCH,
    SYNC_EACH_BATCH,
)
from meshplan.trainers.transformers.model_config import config_of
from meshplan.trainers.transformers.optimizers import optim_of
from meshplan.trainers.transformers.settings import as_flags, every_n_layers, library_of, recomputes_by_fsdp

SCRIPT, _ACCELERATE, _DEEPSPEED = "planned_train.py", "accelerate.yaml", "ds_config.json"
_DTYPES = {"bf16": "bfloat16", "fp8": "bfloat16", "fp16": "float16", "fp32": "float32"}


def _mixed_precision(job: Job) -> str:
    """Accelerate's FSDP makes fp32 shards whenever mixed precision is on, so it is off for 16-bit ones."""
    pure = library_of(job) == "fsdp" and job.recipe.master_weights == "none"
    return "no" if pure or job.workload.precision == "fp32" else job.workload.precision


def _loaded_dtype(job: Job) -> str:
    lora, library = job.recipe.lora, library_of(job)
    if lora:
        wide = lora.base == "fp32" or lora.fp32_activations
    else:  # FSDP and DeepSpeed make their own master weights, a shard at a time
        wide = job.recipe.master_weights == "fp32" and (library is None or job.layout.tp > 1)
    return "float32" if wide else _DTYPES[job.workload.precision]


def _attention(job: Job) -> str:
    """SDPA has no sinks or soft cap, and computes the masked scores of windows and packed documents."""
    model, workload = job.model, job.workload
    if job.stack.attention == "naive":
        return "eager"
    if "sinks" in model.traits or (model.family == "gemma2" and workload.precision == "fp32"):
        return "flex_attention"
    masked = workload.document_len or ("W" in model.mixer_pattern and (model.window or 0) < workload.seq_len)
    masked = masked or model.family == "gemma2"
    return "flash_attention_2" if masked and workload.precision != "fp32" else "sdpa"


def _adapter_settings(job: Job) -> Settings:
    lora, library = job.recipe.lora, library_of(job)
    if lora is None:
        return {}
    four_bit = lora.base == "4bit" or None
    return {
        "use_peft": True,
        "lora_r": lora.rank,
        "lora_alpha": 2 * lora.rank,
        "lora_dropout": 0,  # dropout saves a copy of each adapter's input
        "lora_target_modules": adapters.module_names(job.model, lora.targets),
        "adapter_dtype": None if library == "deepspeed" else _DTYPES[job.recipe.gradients or "fp32"],
        "load_in_8bit": lora.base == "8bit" or None,
        "load_in_4bit": four_bit,
        "use_bnb_nested_quant": four_bit,
        # FSDP can shard 4-bit weights only if they are stored in the type of the other weights.
        "bnb_4bit_quant_storage": _loaded_dtype(job) if four_bit and library == "fsdp" else None,
    }


def script_settings(job: Job) -> Settings:
    recipe, workload, library = job.recipe, job.workload, library_of(job)
    fsdp, liger = library == "fsdp", bool(recipe.fused_kernels) and not job.stack.compile
    every, uses_ddp = every_n_layers(job), library is None and job.cluster.chips > 1
    # Pre-training fills every sequence. TRL refuses that beside context parallelism.
    wrapped = job.stack.framework != "transformers" and job.layout.cp == 1 and not workload.document_len
    return {
        "max_length": workload.seq_len,
        MICRO_BATCH: job.layout.micro_batch,
        ACCUMULATION: job.microbatches,
        "packing": bool(workload.document_len) or wrapped or None,
        "packing_strategy": "wrapped" if wrapped else None,
        "document_len": workload.document_len,
        "dtype": _loaded_dtype(job),
        "bf16": _mixed_precision(job) == "bf16",
        "fp16": _mixed_precision(job) == "fp16" or None,
        "optim": optim_of(recipe, library),
        **_adapter_settings(job),
        "attn_implementation": _attention(job),
        EXPERTS: job.model.moe and ("eager" if recipe.expert_kernels == "looped" else "grouped_mm"),
        "activation_checkpointing": job.layout.recompute == "full" and not recomputes_by_fsdp(job),
        "activation_checkpointing_kwargs.every_n_layers": every if every > 1 else None,
        "activation_offloading": "activations" in (recipe.offload or ()) or None,
        "chunked_loss": recipe.loss == "chunked",
        LIGER: liger or None,
        "torch_compile": job.stack.compile or None,
        "reduce_dtype": "float32" if fsdp and recipe.gradient_traffic == "fp32" else None,
        # The search for unused parameters copies the logits. Only a vision tower's weights go unused.
        "ddp_find_unused_parameters": bool(job.model.towers) if uses_ddp else None,
        "save_only_model": job.layout.tp > 1 or None,  # the Trainer cannot save such an optimizer
        SYNC_EACH_BATCH: bool(recipe.reduce_each_microbatch) if fsdp else None,
    }


def _launcher(job: Job) -> Draft:
    import yaml

    script = f'"$HERE/{SCRIPT}"'
    if library_of(job) == "deepspeed":
        return Draft(
            command=[scripts.torchrun(job), script, f'--deepspeed "$HERE/{_DEEPSPEED}"'],
            files={_DEEPSPEED: json.dumps(deepspeed.config_of(job), indent=2) + "\n"},
        )
    config = accelerate.config_of(
        job,
        sharded=library_of(job) == "fsdp",
        recomputes=recomputes_by_fsdp(job),
        mixed_precision=_mixed_precision(job),
    )
    several = scripts.nodes_of(job)[0] > 1
    rank = '--machine_rank "${NODE_RANK:-${SLURM_NODEID:-0}}"'
    place = f' {rank} --main_process_ip "$MASTER_ADDR" --main_process_port {scripts.PORT}'
    return Draft(
        command=[f'accelerate launch --config_file "$HERE/{_ACCELERATE}"{place if several else ""}', script],
        # One process that sees several GPUs would spread each microbatch over them.
        prelude=['export CUDA_VISIBLE_DEVICES="${CUDA_VISIBLE_DEVICES:-0}"'] * (job.cluster.chips == 1),
        files={_ACCELERATE: yaml.safe_dump(config, sort_keys=False)},
        supply={"NODE_RANK": "this node's number from 0 (default: Slurm's)"} if several else {},
    )


def _model(job: Job) -> Draft:
    """Fine-tuning starts from the preset's weights. Other jobs start from random ones."""
    config, source = config_of(job.model, job.workload.seq_len), model_source(job.model)
    hub_id = source["hub_id"] if source else ""
    weights = hub_id if job.stack.framework == "transformers" or job.recipe.lora else ""
    shape = "$HERE/config.json" if config else hub_id and shlex.quote(hub_id)
    return Draft(
        command=[
            f'--model_name_or_path="${{MODEL-{weights and shlex.quote(weights)}}}"',
            f'--config_name="${{MODEL_CONFIG:-{shape}}}"',
        ],
        files={"config.json": json.dumps(config, indent=2) + "\n"} if config else {},
        supply={
            "MODEL": "a folder or Hugging Face id with weights, or empty for random ones "
            f"(default: {weights or 'empty'})",
            "MODEL_CONFIG": "for random weights, the model's config.json or Hugging Face id "
            f"(default: {'config.json' if config else hub_id or 'none'})",
        },
    )


def packages_for(job: Job) -> list[str]:
    recipe, settings = job.recipe, script_settings(job)
    optim, quantised = settings["optim"], recipe.lora and recipe.lora.base in ("4bit", "8bit")
    wanted = {
        "transformers==5.27.1 trl==1.20.0 accelerate==1.16.0": True,
        "peft==0.22.0": recipe.lora,
        "deepspeed==0.19.8": library_of(job) == "deepspeed",
        "bitsandbytes": quantised or (optim.endswith("bit") and "torch" not in optim),
        "torchao": job.workload.precision == "fp8" or optim == "adamw_torch_8bit",
        "liger-kernel": settings[LIGER],
        "flash-attn": settings["attn_implementation"] == "flash_attention_2",
    }
    return [name for name, needed in wanted.items() if needed]


def write(job: Job) -> Draft:
    launcher, model, (supply, rendezvous) = _launcher(job), _model(job), scripts.rendezvous(job)
    script = (Path(__file__).parent / "planned_train.tmpl").read_text(encoding="utf-8")
    return Draft(
        command=[
            *launcher.command,
            *model.command,
            *scripts.flags(as_flags(script_settings(job))),
            '--tokenizer_name="${TOKENIZER:-}" --data_path="${DATA_PATH:-}"',
            f'--max_steps {scripts.STEPS} --logging_steps 1 --output_dir output "$@"',
        ],
        prelude=[*launcher.prelude, *rendezvous],
        environment=scripts.ALLOCATOR,
        files={SCRIPT: script, **launcher.files, **model.files},
        supply={
            **model.supply,
            "DATA_PATH": "a text, JSON Lines, CSV or Parquet file, or a dataset (default: random tokens)",
            "TOKENIZER": "a Hugging Face tokenizer (default: the model's own)",
            **supply,
            **launcher.supply,
            **scripts.SUPPLY_STEPS,
        },
        notes=[f"It needs: pip install {' '.join(packages_for(job))}"],
    )


def _canonical(job: Job, meaning: dict[str, Any]) -> dict[str, Any]:
    """`transformers`, `accelerate` and `deepspeed` export one script, and differ only in their defaults."""
    job = with_recipe(job)
    recipe, lora = job.recipe, job.recipe.lora
    same: dict[str, Any] = {"stack.framework": "transformers", "recipe.sharded_by": library_of(job)}
    same["recipe.dispatcher"] = None  # experts stay on their chip
    if library_of(job) is None:
        same["recipe.reduce_each_microbatch"] = None
    if recipe.offload_share == 1:
        same["recipe.offload_share"] = None
    if job.stack.compile and recipe.loss == "plain":
        same["recipe.loss"] = "fused"
    if job.workload.precision == "fp32":
        same |= {"recipe.gradients": None, "recipe.gradient_traffic": None}
    if recipe.optimizer in ("sgd", "adafactor"):
        same["recipe.optimizer_state"] = None
    if recipe.recompute_layers == job.model.layers:
        same["recipe.recompute_layers"] = None
    if lora and not job.model.gated:
        same["recipe.lora"] = lora.model_copy(
            update={"targets": tuple(name for name in lora.targets if name != "gate")}
        )
    return meaning | same


EXPORTER = Exporter(lambda model, seq_len: [], write, _canonical)  # any model that transformers has will do
