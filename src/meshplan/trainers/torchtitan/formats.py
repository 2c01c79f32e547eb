"""torchtitan's files: a command, and the TOML file of releases before 0.3."""

import re
from typing import Any

from meshplan.launch_files.config_format import ConfigFormat
from meshplan.trainers.torchtitan.read import read
from meshplan.trainers.torchtitan.write import settings_for

_HARMLESS = re.compile(
    r"^(job\.(?!custom)|(metrics|checkpoint|profiling|profiler|lr-scheduler|tokenizer)\.)"
    r"|^validat(ion|or)\.|^comm\.(?!mode)|^(hf-assets-path|dump-folder)$|^parallelism\.spmd-backend$"
    r"|^model\.(hf-assets-path|tokenizer-path|print-after-conversion)$"
    r"|^optimizer\.(lr|eps|beta[12]|weight-decay|min-lr|param-groups\.\d+\.optimizer-kwargs\..*)$"
    r"|^training\.(steps|warmup-steps|max-norm|seed|dataset|dataset-path)$|^(training\.)?dataloader\."
    r"|^debug\.(no-)?(seed|print-config|save-config-file|enable-structured-logging)$"
    r"|^activation-checkpoint\.(no-)?(preserve-rng-state|determinism-check)$"
    r"|float8\.precompute-float8-dynamic-scale-for-fsdp$|mx\.recipe-name$"
)
_SPEED_ONLY = re.compile(
    r"deterministic|^training\.gc-|^debug\.detect-anomaly|^compile\.backend|^optimizer\.fused$"
    r"|context-parallel-(load-balancer|ptrr)|^model\.norm-type$|enable-compiled-autograd|^fault-tolerance\."
    r"|float8\.(scaling-type|emulate)|mx\..*kernel|(float8|mx)\.(filter-)?fqns$|^activation-checkpoint\.(early-stop|debug)"
)
_SAVES_MEMORY = re.compile(
    r"^activation-checkpoint(\.mode|\.memory-budget|\.per-op-sac.*|\.force-recompute.*)?$"
    r"|early-step-in-backward|force-recompute-fp8-weight"
)
_COSTS_MEMORY = re.compile(r"enable-fsdp-symm-mem")
_PROGRAM = re.compile(
    r"torchtitan[./]train(\.py)?$|(^|/)run_(llama_)?train\.sh$|^--parallelism\.|^--job\.config.file"
)


def _recognises(words: list[str], document: dict[Any, Any]) -> bool:
    model, training = (document.get(name) for name in ("model", "training"))
    names_flavor = isinstance(model, dict) and "flavor" in model
    if isinstance(training, dict) and (names_flavor or {"job", "activation_checkpoint"} <= set(document)):
        return True
    if isinstance(training, dict) and "parallelism" in document:
        return True
    return words[:1] not in (["chmod"], ["cp"], ["ls"], ["cat"]) and any(map(_PROGRAM.search, words))


FORMATS = (
    ConfigFormat(
        "torchtitan",
        "torchtitan",
        _recognises,
        read,
        settings_for,
        _HARMLESS,
        speed_only=_SPEED_ONLY,
        saves_memory=_SAVES_MEMORY,
        costs_memory=_COSTS_MEMORY,
        priority=40,
    ),
)
