"""The arguments of a transformers training script, which DeepSpeed and Accelerate both launch."""

import json
import shlex
from contextlib import suppress
from dataclasses import replace
from typing import Any

from meshplan.catalog.models import model_source
from meshplan.errors import InputError
from meshplan.launch_files import scripts
from meshplan.launch_files.config_format import Draft, Invocation
from meshplan.launch_files.models import preset_called
from meshplan.launch_files.options import Options, Settings
from meshplan.readers.documents import parse_document
from meshplan.readers.hf_config import to_hf_config
from meshplan.readers.models import model_from_config
from meshplan.spec.job import Job
from meshplan.spec.model import Model

MICRO_BATCH, ACCUMULATION = "--per_device_train_batch_size", "--gradient_accumulation_steps"
CHECKPOINTING = "--gradient_checkpointing"
HARMLESS = (
    r"^(output|overwrite|do-|data(?!-parallel)|train-file|validation|eval|per-device-eval|save|logging|report|run-name"
    r"|learning-rate|lr-|warmup|weight-decay|adam-|max-(steps|grad)|num-train|seed|tokenizer|cache|trust|resume"
    r"|preprocessing|streaming|tf32|ddp-timeout|hub|push|remove-unused)"
)
_LENGTHS = (
    "--block_size",
    "--max_seq_length",
    "--max_length",
    "--model_max_length",
    "--cutoff_len",
    "--seq_length",
)
_MODELS = ("--config_name", "--model_name_or_path", "--model_name", "--model")


def lacks(model: Model, seq_len: int | None) -> list[str]:
    return []  # any model that transformers has will do


def _config(job: Job) -> tuple[dict[str, str], str, str]:
    """Files, the default of MODEL_CONFIG as shell code, and that default in words."""
    with suppress(InputError):
        config = to_hf_config(job.model, job.workload.seq_len)
        return {"config.json": json.dumps(config, indent=2) + "\n"}, "-$HERE/config.json", "config.json"
    source = model_source(job.model)
    return ({}, f"-{shlex.quote(source['hub_id'])}", source["hub_id"]) if source else ({}, "?", "none")


def with_script(job: Job, launcher: Draft, settings: Settings) -> Draft:
    """Complete a launcher's draft with the script and its arguments."""
    files, default, described = _config(job)
    supply, meeting = scripts.meeting_place(job)
    precision = job.workload.precision
    arguments = {
        "--block_size": job.workload.seq_len,
        **settings,
        "--bf16": precision in ("bf16", "fp8") or None,
        "--fp16": precision == "fp16" or None,
    }
    return replace(
        launcher,
        environment=scripts.ALLOCATOR,
        prelude=meeting,
        command=[
            launcher.command[0],
            '"${TRAIN_SCRIPT:-run_clm.py}"',
            *launcher.command[1:],
            f'--config_name "${{MODEL_CONFIG:{default}}}"',
            *scripts.flags(arguments),
            '--tokenizer_name "${TOKENIZER:-tokenizer}" --train_file "${DATA_PATH:-train.txt}"',
            f'--do_train --max_steps {scripts.STEPS} --output_dir output "$@"',
        ],
        files=launcher.files | files,
        supply={
            "TRAIN_SCRIPT": "a script with the arguments of transformers' example run_clm.py (default: that)",
            "MODEL_CONFIG": f"the model's config.json or Hugging Face id (default: {described})",
            "TOKENIZER": "a Hugging Face tokenizer (default: ./tokenizer)",
            "DATA_PATH": "a text file to train on (default: train.txt)",
            **supply,
            **launcher.supply,
            **scripts.SUPPLY_STEPS,
        },
    )


def read_model(options: Options, call: Invocation) -> Model | None:
    options.accept(*_MODELS)
    for name in filter(None, map(options.peek, _MODELS)):
        if found := call.open(name if name.endswith(".json") else f"{name}/config.json"):
            return model_from_config(parse_document(found[1], found[0]), "model")
        if preset := preset_called(name):
            return preset
    return None


def read_workload(options: Options, call: Invocation, precision: str | None) -> dict[str, Any]:
    """All but the batch. `precision` is what the launcher's configuration says."""
    options.accept(*_LENGTHS)
    half = [name for name in ("bf16", "fp16") if options.truth(f"--{name}")]
    length = next(filter(options.has, _LENGTHS), "the sequence length")
    return {
        "seq_len": options.count(length, flag="--seq-len", given=call.given.seq_len),
        "precision": precision or (half[0] if half else "fp32"),
    }


def read_recompute(options: Options, call: Invocation, notes: list[str], *, configured: bool) -> str:
    if options.truth(CHECKPOINTING) or configured:
        return "full"
    if not (call.words or call.given.recompute):
        notes.append("The file does not ask for recomputation. If your script does, pass --recompute full.")
    return "none"
