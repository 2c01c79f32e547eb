"""The one reader for launches of a transformers model: Trainer, TRL, Accelerate, DeepSpeed and front ends.

`read` takes a command or a file. A front end with keys of its own calls `reading_of` instead:

    script = Script("Axolotl", defaults={"max_length": 512}, spellings={"max_length": ("sequence_len",)})
    arguments = Arguments(script, as_flags=False)
    gather.add_document(arguments, call, document)        # or arguments.add_flags(words)
    arguments.add_as("use_peft", "adapter", True)         # where values need translating, not only names
    arguments.accept("adapter")
    gather.expand_tables(arguments, call)                 # opens `deepspeed`, flattens `fsdp_config`
    return reading_of(arguments, call)

The keys that are asked for are those of `arguments.SPELLINGS`, with TRL's values. A DeepSpeed configuration
that a front end has built in goes through `deepspeed.config.add_config`, and Accelerate's `fsdp_*` and
`parallelism_config_*` keys are read as they are. Build the `ConfigFormat` with `option_classes.format_of`,
which adds the classes of the shared options and the advice of `settings.settings_for`.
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
from meshplan.trainers.transformers.other_training import refuse_other_training
from meshplan.trainers.transformers.script_rules import NAIVE_FAMILIES
from meshplan.trainers.transformers.spread import Spread

_REPLICA_BYTES = 16  # a parameter, for AdamW in mixed precision


def read(call: Invocation) -> Reading:
    refuse_other_training(Arguments(), program_of(call)[0], model_given=True)  # before any file is looked for
    return reading_of(gather(call), call)


def reading_of(arguments: Arguments, call: Invocation, program: str = "") -> Reading:
    """`program` is the script's name or subcommand, which may tell of DPO or the like."""
    given = call.given
    refuse_other_training(arguments, program, model_given=given.model is not None)
    stated_model = _model(arguments, call)
    model = given.model or stated_model
    pretrained = bool(arguments.peek(arguments.name("model_name_or_path")))
    lora = read_recipe.lora_of(arguments, model, given)
    if model and not lora:
        _assume_sharding(arguments, call, model)
    spread = _spread(arguments, call)
    precision, mixed = _precision(arguments, call, spread)
    compiled = arguments.is_on("torch_compile") | accelerate.is_compiled(arguments)
    recompute, recipe = _recompute(arguments, call, spread, model)
    recipe |= read_recipe.numerics(arguments, lora, precision, mixed=mixed, pretrained=pretrained)
    if arguments.sharded_by == "fsdp" and spread.layout["tp"] > 1:
        recipe["gradient_traffic"] = recipe["gradients"]  # transformers/distributed/fsdp.py
    read_recipe.class_dropout(arguments, saved=bool(lora) and recompute != "full")
    optimizer = read_recipe.optimizer(arguments)
    recipe |= optimizer | spread.recipe | ({} if "optimizer" in spread.recipe else optimizer)
    recipe |= read_recipe.kernels(arguments, model, compiled=compiled)
    offloads = arguments.is_on("activation_offloading") | (
        arguments.is_on(CHECKPOINT_OFFLOAD) & (recompute == "full")
    )
    recipe["offload"] = (*spread.offload, *["activations"] * offloads)
    # A launcher's file alone, or a model without weights, is the job that its own trainer exports.
    framework = "transformers" if pretrained or lora else arguments.sharded_by or "fsdp"
    if framework == "transformers" and arguments.sharded_by:
        recipe["sharded_by"] = arguments.sharded_by
    micro_batch, workload = _batches(arguments, call, spread)
    stack: dict[str, Any] = {"framework": framework, "compile": compiled, "dp_overlap": spread.dp_overlap}
    if arguments.word("attn_implementation") == "eager" or (model and model.family in NAIVE_FAMILIES):
        stack["attention"] = "naive"
    return Reading(
        stated_model,
        {"chips": spread.chips},
        workload | {"precision": precision},
        spread.layout | {"micro_batch": micro_batch, "recompute": recompute},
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
            if preset := preset_called(name):
                return preset
    return None


def _assume_sharding(arguments: Arguments, call: Invocation, model: Model) -> None:
    """A script's file alone leaves sharding to an unseen launcher. Replicas are assumed if they fit."""
    alone = not call.words and arguments.script in (TRAINER, TRL, EARLY_TRL)
    if not alone or arguments.sharded_by or accelerate.trainer_fsdp(arguments) or call.chip_count() == 1:
        return
    if model.params * _REPLICA_BYTES > call.chip.hbm_bytes:
        deepspeed.add_config(arguments, {deepspeed.STAGE: 3})
        arguments.add_as("assumed-sharding", "the launcher's sharding,", "taken to be ZeRO-3")
        arguments.notes.append(
            "It does not say how it is sharded, and a whole replica hardly fits a chip, so DeepSpeed's "
            "ZeRO-3 is assumed. Check the command that launches it instead."
        )


def _is_plain_python(words: list[str]) -> bool:
    """As in `python -u train.py`, with no launcher module before the script."""
    python, *switches = base_names(words[: program_at(words)]) or [""]
    return bool(re.fullmatch(r"python[\d.]*", python)) and all(each.startswith("-") for each in switches)


def _spread(arguments: Arguments, call: Invocation) -> Spread:
    chips = accelerate.chips_of(arguments, call)
    if not chips and _is_plain_python(call.words):
        chips = 1
        if not isinstance(call.chips, int) and (visible_chips(call.variables) or 1) > 1:
            arguments.notes.append(
                "Without a launcher it is one process, so one GPU is assumed. The Trainer would spread it "
                "over all visible GPUs with DataParallel, which is not modelled. Start it with torchrun."
            )
    if arguments.sharded_by == "deepspeed":
        spread = deepspeed.spread_of(arguments, call, chips)
        arguments.is_on(SYNC_EACH_BATCH)  # DeepSpeed decides this by its stage
        return spread
    if accelerate.trainer_fsdp(arguments) or arguments.sharded_by:
        spread = accelerate.fsdp_spread(arguments, call, call.chip_count(chips))
        arguments.sharded_by = "fsdp" if spread.layout["zero"] else None
        return spread if arguments.sharded_by else replace(spread, offload=())
    if accelerate.launches(call.words) and not any(map(arguments.has, (accelerate.KIND, "--multi_gpu"))):
        arguments.add_as("unknown-sharding", "any sharding", "in Accelerate's saved configuration")
        arguments.notes.append(
            "Without --config_file, `accelerate launch` uses what `accelerate config` saved on that machine. "
            "Plain data parallelism is assumed. Name the file in the command to have it read."
        )
    arguments.is_on(SYNC_EACH_BATCH)  # replicas keep whole gradients either way
    return Spread(call.chip_count(chips), {"zero": 0}, {"reduce_each_microbatch": False})


def _precision(arguments: Arguments, call: Invocation, spread: Spread) -> tuple[str, bool]:
    """The precision, and whether autocast brings it about. The script's switches win over the launcher's."""
    flagged = [name for name in ("fp16", "bf16") if arguments.is_on(name)]
    launcher, loaded = accelerate.precision_of(arguments), read_recipe.dtype_of(arguments, "dtype")
    if launcher == "fp8" and flagged:
        arguments.notes.append(f"{flagged[0]} overrides the launcher's fp8, and the run fails. Turn it off.")
        flagged = []
    configured = None if spread.precision == "fp32" and flagged else spread.precision
    if mixed := call.given.precision or configured or next(iter(flagged), launcher):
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
    arguments: Arguments, call: Invocation, spread: Spread, model: Model | None
) -> tuple[str, dict[str, Any]]:
    by_script, every = arguments.is_on(CHECKPOINTING), arguments.number(EVERY_N_LAYERS) or 1
    kind = call.given.recompute or ("full" if by_script or spread.recomputes else "none")
    if kind == "none" and arguments.script is UNSEEN and not call.given.recompute:
        arguments.notes.append(
            "The file does not ask for recomputation. If your script does, pass --recompute full."
        )
    if not (kind == "full" and by_script and every > 1):
        return kind, {}
    if model is None:
        arguments.add_as("unknown-recomputed-layers", "every_n_layers", every)
    return kind, {"recompute_layers": -(-model.layers // every)} if model else {}


def _batches(arguments: Arguments, call: Invocation, spread: Spread) -> tuple[int, dict[str, Any]]:
    """The microbatch, and the workload but for its precision."""
    given = call.given
    name = arguments.name(MICRO_BATCH)
    micro_batch = arguments.count(name, flag="--micro-batch", given=given.micro_batch or spread.micro_batch)
    accumulation = arguments.number(ACCUMULATION) or spread.accumulation
    if arguments.script is UNSEEN and not (accumulation or spread.global_batch or given.batch):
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
        "global_batch": given.batch or spread.global_batch or spread.dp * micro_batch * (accumulation or 1),
    }
    arguments.is_on("packing")  # every sequence is priced as full
    if documents := arguments.number("document_len"):
        workload["document_len"] = documents
    return micro_batch, workload
