"""torchtitan's options. Its older TOML files use the same names, and are read too."""

import re
from itertools import accumulate, pairwise
from math import ceil
from typing import Any

from meshplan.catalog.models import model_named
from meshplan.errors import InputError, shown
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
from meshplan.launch_files.options import Options, Settings
from meshplan.launch_files.shell.unknown import readable
from meshplan.launch_files.splits import lighter_ends, split_of
from meshplan.spec.job import Job
from meshplan.spec.model import Model
from meshplan.trainers.torchtitan.model import SHIPPED, config_module, lacks, read_module

MODULE = "planned_model"
_DEGREES = {
    "tp": "--parallelism.tensor_parallel_degree",
    "cp": "--parallelism.context_parallel_degree",
    "pp": "--parallelism.pipeline_parallel_degree",
    "ep": "--parallelism.expert_parallel_degree",
}
_REPLICATE, _SHARD = (f"--parallelism.data_parallel_{kind}_degree" for kind in ("replicate", "shard"))
_SCHEDULE, _MICRO_BATCH, _CHUNK_LAYERS, _FIRST_LESS, _LAST_LESS = (
    f"--parallelism.pipeline_parallel_{name}"
    for name in (
        "schedule",
        "microbatch_size",
        "layers_per_stage",
        "first_stage_less_layers",
        "last_stage_less_layers",
    )
)
_RESHARD, _DTYPE = "--parallelism.fsdp_reshard_after_forward", "--training.mixed_precision_param"
_LOCAL_BATCH, _BATCH, _SEQ_LEN = (
    f"--training.{name}" for name in ("local_batch_size", "global_batch_size", "seq_len")
)
_SP, _COMPILE = "--parallelism.enable_sequence_parallel", "--compile.enable"
_ASYNC_TP, _RECOMPUTE = "--compile.enable_async_tensor_parallel", "activation-checkpoint"
_CHUNKS = "--parallelism.module_fqns_per_model_part"
_SUBCOMMAND = re.compile(r"activation[-_]checkpoint:(.*)")
_SCHEDULES = {
    "gpipe": "GPipe",
    "1f1b": "1F1B",
    "interleaved": "Interleaved1F1B",
    "zero-bubble": "InterleavedZeroBubble",
    "zbv": "ZBVZeroBubble",
    "dualpipe": "DualPipeV",
}
_DEFAULTS: Settings = {
    **dict.fromkeys((*_DEGREES.values(), _REPLICATE, _MICRO_BATCH, _FIRST_LESS, _LAST_LESS), 1),
    _SHARD: -1,
    _SCHEDULE: "1F1B",
    _RESHARD: "default",
    **dict.fromkeys((_SP, "--compile.no_enable", "--compile.no_enable_async_tensor_parallel"), ""),
    _RECOMPUTE: "selective",
}
_HARMLESS = re.compile(
    r"^(job|metrics|checkpoint|validat\w+|profil\w+|lr-scheduler|dataloader|comm|debug|fault-tolerance|tokenizer)\."
    r"|^(hf-assets|dump-folder|model\.(hf-assets|tokenizer)|optimizer\.(lr|eps|beta|weight|param))"
    r"|^training\.(steps|max-norm|gc-|dataset|(no-)?disable-cuda)|spmd-backend|^(quantize\.|float8\.)"
)


def _negation(flag: str) -> str:
    return flag.replace(".", ".no_", 1)


def _switch(flag: str, on: bool) -> Settings:
    return {flag: on or None, _negation(flag): (not on) or None}


def _chunk_settings(job: Job) -> Settings:
    """torchtitan makes one or two chunks a rank by itself, and more from a chunk's size or a list of them."""
    layout, split = job.layout, split_of(job)
    slots = job.model.layers + layout.first_stage_less + layout.last_stage_less
    each = ceil(slots / len(split))
    settings = {
        _CHUNK_LAYERS: None,
        _CHUNKS: None,
        _FIRST_LESS: layout.first_stage_less,
        _LAST_LESS: layout.last_stage_less,
    }
    if layout.vpp <= 2:
        return settings
    if ceil(slots / each) == len(split):
        return settings | {_CHUNK_LAYERS: each}
    chunks = [[f"layers.{at}" for at in range(*ends)] for ends in pairwise([0, *accumulate(split)])]
    chunks[0].insert(0, "tok_embeddings")
    chunks[-1] += ["norm", "lm_head"]
    return settings | {_CHUNKS: tuple(map(",".join, chunks))}


def layout_settings(job: Job) -> Settings:
    layout, stack = job.layout, job.stack
    shard, piped, overlap = (
        layout.shard if layout.zero else 1,
        layout.pp > 1,
        stack.tp_overlap and layout.tp > 1,
    )
    pipeline = {
        _SCHEDULE: _SCHEDULES[layout.schedule],
        _MICRO_BATCH: layout.micro_batch,
        **_chunk_settings(job),
    }
    return {
        _REPLICATE: layout.dp // shard,
        _SHARD: shard,
        _RESHARD: "never" if layout.zero == 2 else "default",
        **{flag: getattr(layout, name) for name, flag in _DEGREES.items()},
        **(_switch(_SP, layout.sp) if layout.tp > 1 else {}),
        **(pipeline if piped else dict.fromkeys(pipeline)),
        _BATCH: job.workload.global_batch,
        # A pipeline splits the local batch into its microbatches; without one, torchtitan accumulates.
        _LOCAL_BATCH: layout.micro_batch * (job.microbatches if piped else 1),
        **({"--training.disable_cuda_graphs": True} if piped or layout.ep > 1 else {}),
        **_switch(_COMPILE, stack.compile),
        **_switch(_ASYNC_TP, overlap),
        _RECOMPUTE: layout.recompute,
    }


def write(job: Job) -> Draft:
    precision = job.workload.precision
    already_so = dict.fromkeys((_SP, _negation(_COMPILE), _negation(_ASYNC_TP)))
    settings = {
        _SEQ_LEN: job.workload.seq_len,
        _DTYPE: "float32" if precision == "fp32" else "bfloat16",
        "--parallelism.spmd_backend": "partial_dtensor",  # the default needs a newer torch than 2.13
        **layout_settings(job),
        **already_so,
    }
    supply, meeting = scripts.meeting_place(job)
    return Draft(
        environment=scripts.ALLOCATOR,
        prelude=[*meeting, 'export PYTHONPATH="$HERE${PYTHONPATH:+:$PYTHONPATH}"'],
        command=[
            scripts.torchrun(job),
            f"-m torchtitan.train --module {MODULE} --config planned",
            *scripts.flags(settings),
            '--hf_assets_path "${TOKENIZER:-./assets/hf}" --dataloader.dataset "${DATASET:-c4}"',
            f'--training.steps {scripts.STEPS} "$@"',
            f"{_RECOMPUTE}:{job.layout.recompute}",
        ],
        files={f"{MODULE}.py": config_module(job.model, float8=precision == "fp8")},
        supply={
            "TOKENIZER": "a folder with a Hugging Face tokenizer (default: ./assets/hf)",
            "DATASET": "a data set that torchtitan knows (default: c4)",
            **supply,
            **scripts.SUPPLY_STEPS,
        },
        notes=["fp8 needs torchao installed."] * (precision == "fp8"),
    )


def _gather(call: Invocation) -> Options:
    flags, options = Options(), Options(_DEFAULTS)
    flags.add_flags([word for word in call.words[call.program_at() :] if not _SUBCOMMAND.match(word)])
    for found in filter(None, map(_SUBCOMMAND.match, call.words)):
        flags.add(_RECOMPUTE, found[1])
    path = flags.peek("--job.config_file") or call.variables.get("CONFIG_FILE", "")
    options.add_document(call.document or (call.open_document(path) if path.endswith(".toml") else {}))
    options.absorb(flags)
    return options


def _is_on(options: Options, flag: str) -> bool:
    """A switch is bare on the command line and in our defaults, and true or false in TOML."""
    negated = options.present(_negation(flag))
    return options.text(flag) not in (None, "false") and not negated


def _read_base(options: Options, call: Invocation, notes: list[str]) -> tuple[Model | None, bool]:
    """The model of the named configuration and whether it is in fp8. Its settings become the defaults."""
    module = options.text("--module") or call.variables.get("MODULE", "")
    name = options.text("--config") or call.variables.get("CONFIG", "")
    converted = "float8" in (options.text("model.converters") or "")
    if family := options.text("model.name"):  # a TOML file states its own settings
        name = f"{family}_{options.text('model.flavor')}".lower().replace(".", "_").replace("-", "_")
    elif (found := call.open(module.replace(".", "/") + ".py")) and (ours := read_module(found[1], found[0])):
        return ours
    if name not in SHIPPED:
        if call.given.model is None:
            raise InputError(
                f"the configuration {shown(readable(name))} is Python code, which is never run. Pass --model."
            )
        notes.append(f"Options that the command leaves to {shown(readable(name))} get torchtitan's defaults.")
        return None, converted
    preset, local_batch, seq_len, recompute, more = SHIPPED[name]
    if not family:
        options.set_defaults({_LOCAL_BATCH: local_batch, _SEQ_LEN: seq_len, _RECOMPUTE: recompute, **more})
    model = model_named(preset).model_copy(update={"mtp_layers": 0}) if preset else None
    return model, converted or options.peek("float8") is not None


def _read_pipeline(options: Options, layers: int, pp: int, notes: list[str]) -> dict[str, Any]:
    options.accept(_SCHEDULE, _CHUNKS, _CHUNK_LAYERS, _FIRST_LESS, _LAST_LESS, _MICRO_BATCH)
    if pp == 1:
        return {}
    schedule = options.choice(_SCHEDULE, {theirs: ours for ours, theirs in _SCHEDULES.items()})
    if chunks := options.words(_CHUNKS):
        split = [chunk.count("layers.") for chunk in " ".join(chunks).replace('", "', ",").split()]
        if sum(split) != layers or len(split) % pp:
            raise InputError(
                f"{_CHUNKS} should spread {layers} layers over a multiple of {pp} chunks. Correct it."
            )
        return {"schedule": schedule, "vpp": len(split) // pp, **lighter_ends(split, notes)}
    first, last = (options.count(flag, least=-1024) for flag in (_FIRST_LESS, _LAST_LESS))
    vpp = 1 if schedule in ("gpipe", "1f1b") else 2
    if each := options.whole(_CHUNK_LAYERS):
        vpp, spare = divmod(ceil((layers + first + last) / each), pp)
        if spare:
            raise InputError(
                f"{_CHUNK_LAYERS} {each} makes {vpp * pp + spare} chunks, which pp {pp} does not divide. "
                "Change it."
            )
    return {"schedule": schedule, "vpp": vpp, "first_stage_less": first, "last_stage_less": last}


def _read_stack(options: Options) -> dict[str, Any]:
    overlap = _is_on(options, _ASYNC_TP) or _is_on(options, "--parallelism.enable_async_tensor_parallel")
    compiled = _is_on(options, _COMPILE) or _is_on(options, "--training.compile")
    return {
        "compile": compiled and "model" in (options.text("--compile.components") or "model"),
        "tp_overlap": overlap,
    }


def read(call: Invocation) -> Reading:
    options, given, notes = _gather(call), call.given, list[str]()
    stated, float8 = _read_base(options, call, notes)
    model = given.model or stated
    if model is None:
        raise InputError("its model is not among the presets. Pass --model, with its config.json.")
    degrees = {name: options.count(flag) for name, flag in _DEGREES.items()}
    replica, copies = degrees["tp"] * degrees["cp"] * degrees["pp"], options.count(_REPLICATE)
    shard = options.count(_SHARD, least=-1)
    chips = call.chip_count(replica * copies * shard if shard > 0 else None)
    shard = shard if shard > 0 else data_parallel(chips, replica * copies)
    options.set_defaults({_SHARD: shard} if not options.has(_SHARD) else {})
    piped = degrees["pp"] > 1
    local_batch = options.count(
        _LOCAL_BATCH, flag="--micro-batch", given=None if piped else given.micro_batch
    )
    batch = batch_of(options, _BATCH, given, local_batch * copies * shard)
    if piped and batch > local_batch * copies * shard:
        notes.append("It fills and drains the pipeline several times a step; one long pipeline is priced.")
    recomputes = {name: name for name in ("none", "selective", "full")}
    layout = {
        **degrees,
        **_read_pipeline(options, model.layers, degrees["pp"], notes),
        "dp": copies * shard,
        "shard": shard,
        "zero": options.choice(_RESHARD, {"default": 3, "always": 3, "never": 2}),
        "etp": degrees["tp"] if degrees["ep"] == 1 else 1,
        "sp": _is_on(options, _SP) and degrees["tp"] > 1,
        "micro_batch": given.micro_batch or (options.count(_MICRO_BATCH) if piped else local_batch),
        "recompute": options.choice("activation_checkpoint.mode", recomputes)
        or options.choice(_RECOMPUTE, recomputes),
    }
    workload = {
        "seq_len": options.count(_SEQ_LEN, flag="--seq-len", given=given.seq_len),
        "global_batch": batch,
        "precision": "fp8"
        if float8
        else options.choice(_DTYPE, {"bfloat16": "bf16", "float32": "fp32"}) or "bf16",
    }
    return Reading(stated, {"chips": chips}, workload, layout, _read_stack(options), options, notes)


def _recognises(words: list[str], document: dict[Any, Any]) -> bool:
    signs = re.compile(
        r"torchtitan[./]train(\.py)?$|(^|/)run_train\.sh$|^--parallelism\.|^--job\.config.file"
    )
    programs = words[:1] in (["chmod"], ["cp"], ["ls"], ["cat"])
    return {"training", "parallelism"} <= set(document) or (not programs and any(map(signs.search, words)))


def _canonical(job: Job, meaning: dict[str, Any]) -> dict[str, Any]:
    """In a pipeline, it keeps weights gathered at either ZeRO stage."""
    return meaning | ({"layout.zero": 3} if meaning["layout.zero"] == 2 and job.layout.pp > 1 else {})


FORMATS = (
    ConfigFormat(
        "torchtitan",
        "torchtitan",
        _recognises,
        read,
        lambda job, _: layout_settings(job),
        _HARMLESS,
        priority=40,
    ),
)
EXPORTER = Exporter(lacks, write, _canonical)
