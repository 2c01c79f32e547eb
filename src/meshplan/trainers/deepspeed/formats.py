"""DeepSpeed's JSON, on its own, behind a launch command, or inside an Accelerate YAML."""

import json
import re
from typing import Any

from meshplan.errors import InputError
from meshplan.launch_files import scripts
from meshplan.launch_files.config_format import ConfigFormat, Draft, Exporter, Invocation, Reading, batch_of
from meshplan.launch_files.options import Options, Settings, flattened
from meshplan.spec.job import Job
from meshplan.trainers.transformers import arguments as hugging_face
from meshplan.trainers.transformers.arguments import ACCUMULATION, CHECKPOINTING, MICRO_BATCH

CONFIG = "ds_config.json"
_BATCH, _MICRO_BATCH = "train_batch_size", "train_micro_batch_size_per_gpu"
_STAGE, _OVERLAP = "zero_optimization.stage", "zero_optimization.overlap_comm"
# A script's flag and the JSON's key for it have one name, so the key gets a prefix among the options.
_ACCUMULATION = "config.gradient_accumulation_steps"
_FROM_ACCELERATE = {"zero_stage": _STAGE, "gradient_accumulation_steps": _ACCUMULATION}
_HARMLESS = re.compile(
    hugging_face.HARMLESS
    + r"|^(scheduler|optimizer\.params|tensorboard|wandb|flops-profiler|comms-logger|checkpoint|fp16|bf16)\."
    r"|^(gradient-clipping|steps-per-print|wall-clock|prescale|zero-allow|zero3-|deepspeed-(multinode|hostfile))"
    r"|^zero-optimization\.(contiguous|reduce-|allgather|sub-group|stage3-(gather|prefetch|param-pers)|round-robin)"
)


def layout_settings(job: Job) -> Settings:
    layout = job.layout
    return {
        _STAGE: layout.zero,
        _OVERLAP: job.stack.dp_overlap,
        _MICRO_BATCH: layout.micro_batch,
        _ACCUMULATION: job.microbatches,
        MICRO_BATCH: layout.micro_batch,
        ACCUMULATION: job.microbatches,
        CHECKPOINTING: layout.recompute == "full" or None,
    }


def write(job: Job) -> Draft:
    config = {
        _BATCH: job.workload.global_batch,
        _MICRO_BATCH: job.layout.micro_batch,
        "gradient_accumulation_steps": job.microbatches,
        "gradient_clipping": 1.0,
        **{name: {"enabled": job.workload.precision == name} for name in ("bf16", "fp16")},
        "zero_optimization": {"stage": job.layout.zero, "overlap_comm": job.stack.dp_overlap},
    }
    launcher = Draft(
        command=[scripts.torchrun(job), f'--deepspeed "$HERE/{CONFIG}"'],
        files={CONFIG: json.dumps(config, indent=2) + "\n"},
    )
    compiled = {"--torch_compile": job.stack.compile or None}
    return hugging_face.with_script(job, launcher, layout_settings(job) | compiled)


def add_config(options: Options, document: dict[Any, Any]) -> None:
    """A value of "auto" is the script's to give. Offloading to nowhere is no offloading."""
    for name, value in flattened(document):
        if str(value).strip().lower() not in ("auto", "none") and not name.endswith("pin_memory"):
            options.add_document({_FROM_ACCELERATE.get(name, name): value})
            options.spellings[_FROM_ACCELERATE.get(name, name).replace("_", "-")] = name


def _agreed(options: Options, key: str, flag: str) -> int | None:
    values = {options.whole(key), options.whole(flag)} - {None}
    if len(values) > 1:
        raise InputError(f'{options.spelled(key)} and {flag} disagree. Make them equal, or the first "auto".')
    options.optional += [
        name for name in (key, flag) if not options.has(name) and options.has(flag if name == key else key)
    ]
    return values.pop() if values else None


def reading_of(call: Invocation, options: Options, chips: int | None, precision: str | None) -> Reading:
    """`chips` and `precision` are what an Accelerate YAML says of them."""
    given, notes = call.given, list[str]()
    micro_batch = _agreed(options, _MICRO_BATCH, MICRO_BATCH)
    accumulation, stated = _agreed(options, _ACCUMULATION, ACCUMULATION), options.whole(_BATCH)
    implied = stated // (micro_batch * accumulation) if stated and micro_batch and accumulation else None
    chips = call.chip_count(chips or implied or None)
    if implied is not None and stated != chips * (micro_batch or 1) * (accumulation or 1) and not given.batch:
        raise InputError(
            f"{_BATCH} is {stated}, but {chips} chips × {micro_batch} sequences × {accumulation} steps is "
            f"{chips * (micro_batch or 1) * (accumulation or 1)}. Correct it, or --chips."
        )
    derived = stated // (chips * (accumulation or 1)) if stated else None
    micro_batch = options.count(
        _MICRO_BATCH, flag="--micro-batch", given=given.micro_batch or micro_batch or derived
    )
    if not (accumulation or stated or given.batch or call.words):
        notes.append("It gives no accumulation steps, so one is assumed. Pass --batch if there are more.")
    enabled = [name for name in ("bf16", "fp16") if options.truth(f"{name}.enabled")]
    workload = hugging_face.read_workload(options, call, enabled[0] if enabled else precision)
    if workload["precision"] == "fp32" and not (call.words or given.precision or options.has("bf16.enabled")):
        workload["precision"] = "bf16"
        notes.append("It leaves the precision to your script, so bf16 is assumed. See --precision.")
    workload["global_batch"] = batch_of(options, _BATCH, given, chips * micro_batch * (accumulation or 1))
    zero = options.whole(_STAGE, least=0) or 0
    options.set_defaults({_STAGE: 0, _OVERLAP: zero == 3})
    options.accept("--deepspeed", "--deepspeed_config")
    if (options.peek("optimizer.type") or "").lower().endswith(("adam", "adamw")):
        options.accept("optimizer.type")
    recompute = hugging_face.read_recompute(options, call, notes, configured=False)
    layout = {"zero": zero, "micro_batch": micro_batch, "recompute": recompute}
    stack = {
        "framework": "deepspeed",
        "dp_overlap": options.truth(_OVERLAP),
        "compile": options.truth("--torch_compile"),
    }
    return Reading(
        hugging_face.read_model(options, call), {"chips": chips}, workload, layout, stack, options, notes
    )


def read(call: Invocation) -> Reading:
    options = Options()
    options.add_flags(call.words[call.program_at() :])
    path = options.peek("--deepspeed_config") or options.peek("--deepspeed") or ""
    add_config(options, call.document or call.open_document(path))
    return reading_of(call, options, None, None)


def _recognises(words: list[str], document: dict[Any, Any]) -> bool:
    flagged = any(re.fullmatch(r"--deepspeed([_-]config)?(=.*)?", word) for word in words)
    return flagged or not {"zero_optimization", _BATCH, _MICRO_BATCH}.isdisjoint(document)


FORMATS = (
    ConfigFormat(
        "DeepSpeed",
        "deepspeed",
        _recognises,
        read,
        lambda job, _: layout_settings(job),
        _HARMLESS,
        priority=20,
    ),
)
EXPORTER = Exporter(hugging_face.lacks, write)
