"""The options that are not modelled, grouped by their effect on time and memory.

Names have hyphens for underscores. Some, such as unknown-optimizer, are made up by the reader, to report a
value that it cannot model.
"""

import re
from collections.abc import Callable
from typing import Any

from meshplan.launch_files.config_format import ConfigFormat, Invocation, Reading
from meshplan.trainers.transformers.settings import settings_for

_HARMLESS = (
    # TrainingArguments: the schedule, logging, saving, evaluation and the Hub
    r"output-dir|overwrite-\w+(-dir)?|do-\w+|(per-device-)?eval(uation)?(-.*)?|save(-.*)?|log(ging)?-.*|report-to",
    r"run-name|project|trackio-.*|wandb.*|swanlab.*|disable-tqdm|include-(num|for|tokens|inputs)-.*|plot-loss",
    r"learning-rate|lr(-.*)?|min-lr.*|warmup-.*|weight-decay|adam-.*|max-(steps|grad-norm)|num-train-epochs",
    r"(data-)?seed|resume-.*|hub-.*|push-to-hub.*|load-best-model-at-end|metric-for-best-model|greater-is-better",
    r"ignore-(data-skip|bias-buffers)|restore-callback-.*|label-names|remove-unused-columns|local-rank|debug",
    r"prediction-loss-only|(bf16|fp16)-full-eval|average-tokens-across-devices|neftune-noise-alpha|use-cache",
    r"skip-memory-metrics|enable-jit-checkpoint|batch-eval-metrics|ddp-(timeout|backend|broadcast-buffers)",
    r"ddp-find-unused-parameters|with-tracking|checkpointing-steps|num-warmup-steps|max-train-steps",
    r"env\.(?!PYTORCH|ACCELERATE|FSDP|CUDA).*",
    r"(gradient|activation)-checkpointing-kwargs\.use-reentrant|use-reentrant|tf32|half-precision-backend",
    # The data and the tokenizer
    r"datasets?([-.].*)?|data-(path|dir|files?|name|split)|dataloader-.*|(train|validation|test)-(file|data|path|split).*",
    r"(use-(fast|slow)-)?tokenizer(-.*)?|cache-dir|preprocessing-.*|streaming|(chat-)?template(-.*)?|(eos|pad)-token",
    r"max-(train-|eval-)?samples|shuffle-dataset|truncation-mode|(completion|assistant)-only-loss|length-column-name",
    r"group-by-length|train-sampling-strategy|packing-strategy|pad-to-multiple-of|padding-free|lazy-preprocess",
    r"splits|add-special-tokens|append-concat-token",
    # Loading and adapters
    r"(model-init-kwargs\.)?(trust-remote-code|(model-)?revision|token|low-cpu-mem-usage)|router-aux-loss-coef",
    r"lora-(alpha|task-type)|use-rslora|use-(bnb-)?nested-quant",
    r"bnb-4bit-(quant-type|quant-storage(-dtype)?|use-double-quant|compute-dtype)",
    r"use-flash-att(n|ention)(-2)?|loss-type|stage|liger-kernel-config\.(cross-entropy|rope|swiglu|geglu)",
    # Accelerate
    r"compute-environment|downcast-bf16|enable-cpu-affinity|machine-rank|main-.*|num-(machines|cpu-threads.*)",
    r"rdzv-.*|tpu-.*|gpu-ids|same-network|use-cpu|multi-gpu|(fp8-)?backend|dynamo-(mode|use-.*)|tee|role|m|module",
    r"max-restarts|monitor-interval|quiet|enable-fsdp-float8-all-gather|pad-inner-dim|gradient-clipping",
    r"fsdp-(version|auto-wrap-policy|state-dict-type|cpu-ram-efficient-loading|sync-module-states|use-orig-params)",
    r"fsdp-(transformer-layer-cls-to-wrap|\w+ward-prefetch(-policy)?|limit-all-gathers|min-num-params|xla.*)",
    r"zero3-(init-flag|save-16bit-model)|deepspeed-(multinode-launcher|hostfile|config-file)",
    r"parallelism-config-(sp-(backend|seq-.*|attn-.*)|dp-(replicate|shard)-size|cp-backend)|use-parallelism-config",
    # DeepSpeed
    r"(scheduler|optimizer\.params|tensorboard|csv-monitor|flops-profiler|comms-logger|checkpoint)\..*",
    r"fp16\.(loss-scale.*|initial-scale-power|(consecutive-)?hysteresis|min-loss-scale|auto-cast)|memory-breakdown",
    r"steps-per-print|wall-clock-breakdown|prescale-gradients|zero-allow-untested-optimizer|dump-state",
    r"zero-force-ds-cpu-optimizer|zero-optimization\.(contiguous-gradients|reduce-scatter|allgather-partitions)",
    r"zero-optimization\.(round-robin-gradients|.*pin-memory|(stage3-)?gather-.*)",
)
_SPEED_ONLY = (
    r"torch-compile-(mode|backend)|torch-empty-cache-steps|full-determinism|ddp-static-graph",
    r"ddp-bucket-cap-mb|aio\..*|zero-optimization\.(offload-\w+\.(nvme-path|buffer-.*|fast-init|max-in-cpu|pipeline.*))",
    r"zero-optimization\.zero-quantized-(weights|gradients)|lora-dropout",
)
_SAVES_MEMORY = (
    r"auto-find-batch-size|model-init-kwargs\.use-kernels|activation-checkpointing\..*|use-unsloth(-gc)?",
    r"freeze-.*|unknown-(optimizer|sharding|adapters|quantisation)",
)
_COSTS_MEMORY = (
    r"(lora-)?modules-to-save|lora-target-parameters|use-dora|label-smoothing-factor|unknown-(lora|recomputed)-.*",
    r"gradient-checkpointing-kwargs\.selective|zero-optimization\.(zero-hpz-partition-size|offload-optimizer\.ratio)",
    r"zero-optimization\.(.*-bucket-size|sub-group-size|.*param-persistence-threshold|.*max-(live|reuse)-.*)",
    r"assumed-sharding|unwrapped-layers|gathered-weights",
)


def _pattern(*parts: str) -> re.Pattern[str]:
    return re.compile(f"^({'|'.join(filter(None, parts))})$")


def format_of(
    title: str,
    trainer: str,
    recognises: Callable[[list[str], dict[Any, Any]], bool],
    read: Callable[[Invocation], Reading],
    *,
    priority: int,
    harmless: str = "",
    speed_only: str = "",
    saves_memory: str = "",
    costs_memory: str = "",
) -> ConfigFormat:
    """The last four are regular expressions for a front end's own options. Each matches a whole name."""
    return ConfigFormat(
        title,
        trainer,
        recognises,
        read,
        settings_for,
        harmless=_pattern(*_HARMLESS, harmless),
        speed_only=_pattern(*_SPEED_ONLY, speed_only),
        saves_memory=_pattern(*_SAVES_MEMORY, saves_memory),
        costs_memory=_pattern(*_COSTS_MEMORY, costs_memory),
        priority=priority,
    )
