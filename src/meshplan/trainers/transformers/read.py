"""The one reader for launches of a Hugging Face model: Trainer, TRL, Accelerate, DeepSpeed and front ends.

`read` takes a command or a file. A front end such as Axolotl first translates its own keys to those of
`arguments.SPELLINGS`, and then calls `reading_of`: see front_ends/front_end.py.
"""

import re
from dataclasses import replace
from typing import Any

from meshplan.launch_files.config_format import Invocation, Reading
from meshplan.launch_files.launchers import visible_chips
from meshplan.launch_files.models import preset_called
from meshplan.launch_files.programs import base_names, program_at
from meshplan.readers.documents import parse_document
from meshplan.readers.models import model_from_config
from meshplan.spec.model import Model
from meshplan.trainers.accelerate import config as accelerate
from meshplan.trainers.deepspeed import config as deepspeed
from meshplan.trainers.transformers import read_recipe
from meshplan.trainers.transformers.arguments import (
    ACCUMULATION,
    CHECKPOINT_OFFLOAD,
    CHECKPOINTING,
    EARLY_TRL,
    EVERY_N_LAYERS,
    MICRO_BATCH,
    SYNC_EACH_BATCH,
    TRAINER,
    TRL,
    UNSEEN,
    Arguments,
)
from meshplan.trainers.transformers.gather import gather, program_of
from meshplan.trainers.transformers.launcher_config import LauncherConfig
from meshplan.trainers.transformers.other_training import refuse_other_training
from meshplan.trainers.transformers.script_rules import NAIVE_FAMILIES

_REPLICA_BYTES = 16  # bytes per parameter, for AdamW in mixed precision


def read(call: Invocation) -> Reading:
    refuse_other_training(Arguments(), program_of(call)[0], model_given=True)  # before any file is looked for
    return reading_of(gather(call), call)


def reading_of(arguments: Arguments, call: Invocation) -> Reading:
    given = call.given
    refuse_other_training(arguments, "", model_given=given.model is not None)
    stated_model = _model(arguments, call)
    model = given.model or stated_model
    pretrained = bool(arguments.peek(arguments.name("model_name_or_path")))
    lora = read_recipe.lora_of(arguments, model, given)
    if not lora:
        read_recipe.report_unseen_adapters(arguments, program_of(call)[0])
    if model and not lora:
        _assume_sharding(arguments, call, model)
    launcher = _launcher_config(arguments, call)
    precision, mixed = _precision(arguments, call, launcher)
    compiled = arguments.is_on("torch_compile") | accelerate.is_compiled(arguments)
    recompute, recipe = _recompute(arguments, call, launcher, model)
    recipe |= read_recipe.numerics(arguments, lora, precision, mixed=mixed, pretrained=pretrained)
    if arguments.sharded_by == "fsdp" and launcher.layout["tp"] > 1:
        recipe["gradient_traffic"] = recipe["gradients"]  # transformers/distributed/fsdp.py
    read_recipe.report_dropout(arguments, stores_activations=bool(lora) and recompute != "full")
    optimizer = read_recipe.optimizer(arguments)
    recipe |= launcher.recipe
    if "optimizer" not in launcher.recipe:  # one in DeepSpeed's JSON replaces the script's
        recipe |= optimizer
    recipe |= read_recipe.kernels(arguments, model, compiled=compiled)
    offloads = arguments.is_on("activation_offloading") | (
        arguments.is_on(CHECKPOINT_OFFLOAD) & (recompute == "full")
    )
    recipe["offload"] = (*launcher.offload, *["activations"] * offloads)
    # Fine-tuning is a `transformers` job. Training from random weights is named after its sharding library.
    # An `fsdp` job on one chip launches without FSDP, so a launch that has it there is `transformers` too.
    lone_fsdp = arguments.sharded_by == "fsdp" and launcher.chips == 1 and not launcher.offload
    framework = "transformers" if pretrained or lora or lone_fsdp else arguments.sharded_by or "fsdp"
    if framework == "transformers" and arguments.sharded_by:
        recipe["sharded_by"] = arguments.sharded_by
    micro_batch, workload = _batches(arguments, call, launcher)
    stack: dict[str, Any] = {"framework": framework, "compile": compiled, "dp_overlap": launcher.dp_overlap}
    if arguments.word("attn_implementation") == "eager" or (model and model.family in NAIVE_FAMILIES):
        stack["attention"] = "naive"
    return Reading(
        stated_model,
        {"chips": launcher.chips},
        workload | {"precision": precision},
        launcher.layout | {"micro_batch": micro_batch, "recompute": recompute},
        stack,
        arguments,
        arguments.notes,
        recipe,
    )


def _model(arguments: Arguments, call: Invocation) -> Model | None:
    for option in [arguments.name(key) for key in ("model_name_or_path", "config_name")]:
        if name := arguments.peek(option):
            if found := call.open(name if name.endswith(".json") else f"{name}/config.json"):
                return model_from_config(parse_document(found[1], found[0]), "model")
            unquantised = name.removesuffix(read_recipe.quantised_suffix(name))
            if preset := preset_called(name) or preset_called(unquantised):
                return preset
    return None


def _assume_sharding(arguments: Arguments, call: Invocation, model: Model) -> None:
    """A script's YAML alone does not show the launcher. If a whole copy cannot fit, assume ZeRO-3."""
    alone = not call.words and arguments.script in (TRAINER, TRL, EARLY_TRL)
    if not alone or arguments.sharded_by or accelerate.trainer_fsdp(arguments) or call.chip_count() == 1:
        return
    if model.params * _REPLICA_BYTES > call.chip.hbm_bytes:
        deepspeed.add_config(arguments, {deepspeed.STAGE: 3})
        arguments.add_as("assumed-sharding", "the launcher's sharding,", "taken to be ZeRO-3")
        arguments.notes.append(
            "It does not say how it is sharded, and a whole copy would not fit one chip, so DeepSpeed's "
            "ZeRO-3 is assumed. Check the command that launches it instead."
        )


def _is_plain_python(words: list[str]) -> bool:
    """As in `python -u train.py`, with no launcher module before the script."""
    python, *switches = base_names(words[: program_at(words)]) or [""]
    return bool(re.fullmatch(r"python[\d.]*", python)) and all(each.startswith("-") for each in switches)


def _launcher_config(arguments: Arguments, call: Invocation) -> LauncherConfig:
    chips = accelerate.chips_of(arguments, call)
    if not chips and _is_plain_python(call.words):
        chips = 1
        if not isinstance(call.chips, int) and (visible_chips(call.variables) or 1) > 1:
            arguments.notes.append(
                "Without a launcher it is one process, so one GPU is assumed. The Trainer would spread it "
                "over all visible GPUs with DataParallel, which is not modelled. Start it with torchrun."
            )
    if arguments.sharded_by == "deepspeed":
        launcher = deepspeed.read_config(arguments, call, chips)
        arguments.accept(SYNC_EACH_BATCH)  # DeepSpeed decides this by its stage
        return launcher
    if accelerate.trainer_fsdp(arguments) or arguments.sharded_by:
        launcher = accelerate.read_fsdp(arguments, call, call.chip_count(chips))
        arguments.sharded_by = "fsdp" if launcher.layout["zero"] else None
        return launcher if arguments.sharded_by else replace(launcher, offload=())
    if accelerate.launches(call.words) and not any(map(arguments.has, (accelerate.KIND, "--multi_gpu"))):
        arguments.add_as("unknown-sharding", "any sharding", "in Accelerate's saved configuration")
        arguments.notes.append(
            "Without --config_file, `accelerate launch` uses what `accelerate config` saved on that machine. "
            "Plain data parallelism is assumed. Name the file in the command to have it read."
        )
    arguments.accept(SYNC_EACH_BATCH)  # replicas keep whole gradients either way
    return LauncherConfig(call.chip_count(chips), {"zero": 0}, {"reduce_each_microbatch": False})


def _precision(arguments: Arguments, call: Invocation, launcher: LauncherConfig) -> tuple[str, bool]:
    """The precision, and whether it comes from autocast. The script's flags win over the launcher's."""
    flagged = [name for name in ("fp16", "bf16") if arguments.is_on(name)]
    by_accelerate, loaded = accelerate.precision_of(arguments), read_recipe.dtype_of(arguments, "dtype")
    if by_accelerate == "fp8" and flagged:
        arguments.notes.append(f"{flagged[0]} overrides the launcher's fp8, and the run fails. Turn it off.")
        flagged = []
    configured = None if launcher.precision == "fp32" and flagged else launcher.precision
    if mixed := call.given.precision or configured or next(iter(flagged), by_accelerate):
        return mixed, mixed != "fp32"
    if loaded in ("bf16", "fp16") and arguments.sharded_by != "deepspeed":
        return loaded, False
    if (
        arguments.script is UNSEEN
        and not arguments.has("mixed_precision")
        and arguments.sharded_by == "deepspeed"
    ):
        arguments.notes.append("It leaves the precision to your script, so bf16 is assumed. See --precision.")
        return "bf16", True
    return "fp32", False


def _recompute(
    arguments: Arguments, call: Invocation, launcher: LauncherConfig, model: Model | None
) -> tuple[str, dict[str, Any]]:
    by_script, every = arguments.is_on(CHECKPOINTING), arguments.number(EVERY_N_LAYERS) or 1
    kind = call.given.recompute or ("full" if by_script or launcher.recomputes else "none")
    if kind == "none" and arguments.script is UNSEEN and not call.given.recompute:
        arguments.notes.append(
            "The file does not ask for recomputation. If your script does, pass --recompute full."
        )
    if not (kind == "full" and by_script and every > 1):
        return kind, {}
    if model is None:
        arguments.add_as("unknown-recomputed-layers", "every_n_layers", every)
    return kind, {"recompute_layers": -(-model.layers // every)} if model else {}


def _batches(arguments: Arguments, call: Invocation, launcher: LauncherConfig) -> tuple[int, dict[str, Any]]:
    """The microbatch, and the keys of the workload other than its precision."""
    given = call.given
    name = arguments.name(MICRO_BATCH)
    micro_batch = arguments.count(name, flag="--micro-batch", given=given.micro_batch or launcher.micro_batch)
    accumulation = arguments.number(ACCUMULATION) or launcher.accumulation
    if arguments.script is UNSEEN and not (accumulation or launcher.global_batch or given.batch):
        arguments.notes.append(
            "It gives no accumulation steps, so one is assumed. Pass --batch if there are more."
        )
    arguments.set_defaults({arguments.name(ACCUMULATION): 1})
    length = arguments.name("max_length")
    known = arguments.peek(length) is not None
    workload = {
        "seq_len": arguments.count(
            length if known else "the sequence length", flag="--seq-len", given=given.seq_len
        ),
        "global_batch": given.batch
        or launcher.global_batch
        or launcher.dp * micro_batch * (accumulation or 1),
    }
    arguments.is_on("packing")  # every sequence is priced as full
    if documents := arguments.number("document_len"):
        workload["document_len"] = documents
    return micro_batch, workload
