"""From torchtitan's options, in any release, to the parts of a job."""

import re
from math import ceil
from typing import Any

from meshplan.errors import InputError, shown
from meshplan.launch_files.config_format import Given, Invocation, Reading, batch_of, data_parallel
from meshplan.launch_files.options import Options, ask_for
from meshplan.launch_files.shell.unknown import readable, unknown_parts
from meshplan.launch_files.splits import lighter_ends
from meshplan.spec.model import Model
from meshplan.trainers.torchtitan.model import read_module
from meshplan.trainers.torchtitan.read_recipe import read_recipe, toml_switches
from meshplan.trainers.torchtitan.releases import OF_2024, SPELLINGS, V0_2, V0_3, Release
from meshplan.trainers.torchtitan.shipped import SHIPPED, shipped_model
from meshplan.trainers.torchtitan.switches import CodeSwitches
from meshplan.trainers.torchtitan.write import SCHEDULES

_SUBCOMMAND = re.compile(r"activation[-_]checkpoint:(.*)")
_PIPELINE = ("schedule", "micro_batch", "microbatches", "split_points", "chunks", "chunk_layers")
_SCHEDULE_NAMES = {theirs: ours for ours, theirs in SCHEDULES.items()} | dict.fromkeys(
    ("interleaved_1f1b", "flexible_interleaved_1f1b", "FlexibleInterleaved1F1B"), "interleaved"
)


def _gather(call: Invocation) -> Options:
    flags, options, words = Options(), Options(), call.arguments
    flags.add_flags([word for word in words if not _SUBCOMMAND.match(word)])
    for found in filter(None, map(_SUBCOMMAND.match, words)):
        flags.add("activation-checkpoint", found[1])
    path = flags.peek("--job.config_file") or call.variables.get("CONFIG_FILE", "")
    options.add_document(call.document or (call.open_document(path) if path else {}))
    options.absorb(flags)
    return options


def _read_code(release: Release, call: Invocation, notes: list[str]) -> tuple[Model | None, CodeSwitches]:
    """The model and switches of the named Python configuration. Its other settings become the defaults."""
    module = release.options.text("--module") or call.variables.get("MODULE", "")
    name = release.options.peek("--config") or call.variables.get("CONFIG", "")
    if (found := call.open(module.replace(".", "/") + ".py")) and (ours := read_module(found[1], found[0])):
        release.options.accept("--config")
        return ours[0], CodeSwitches.parse(ours[1], at="RECIPE")
    if shipped := SHIPPED.get(name):
        release.options.accept("--config")
        release.set_defaults(shipped.options)
        return shipped_model(shipped.model), CodeSwitches.parse(shipped.switches)
    if call.given.model is None:
        if unknown_parts(name):
            raise ask_for("--config", name)
        raise InputError(
            f"the configuration {shown(name)} is Python code, which is never run. Pass --model.",
            field="model",
        )
    if name and not release.options.has("--config"):  # left unread, since the code may set anything
        release.options.add("CONFIG", name)
    release.options.set_defaults({release.name(ours): None for ours in ("seq_len", "local_batch")})
    notes.append(f"Options that the command leaves to {shown(readable(name))} get torchtitan's defaults.")
    return None, CodeSwitches()


def _read_flavor(release: Release) -> tuple[Model | None, CodeSwitches]:
    family, flavor = release.options.text("model.name") or "llama3", release.options.text("model.flavor")
    name = f"{family}_{flavor}"[:200].lower()
    return shipped_model(name), toml_switches(release, name)


def _split(release: Release, layers: int) -> list[int] | None:
    """The layers of each chunk, where the file lists them."""
    if chunks := " ".join(release.options.words(release.name("chunks"))):
        parts = re.findall(r"\[[^][]*\]", chunks) if "[" in chunks else chunks.split()
        return [part.count("layers.") for part in parts]
    points = re.findall(r"layers\.(\d{1,6})", " ".join(release.options.words(release.name("split_points"))))
    starts = [0, *map(int, points)]
    return [end - start for start, end in zip(starts, [*starts[1:], layers], strict=True)] if points else None


def _read_pipeline(release: Release, layers: int, pp: int, notes: list[str]) -> dict[str, Any]:
    options = release.options
    options.accept(*(name for ours in (*_PIPELINE, "first_less", "last_less") for name in SPELLINGS[ours]))
    if pp == 1:
        return {}
    schedule = options.choice(release.name("schedule"), _SCHEDULE_NAMES)
    if split := _split(release, layers):
        if sum(split) != layers or len(split) % pp or min(split) < 0:
            name = release.name("chunks" if options.has(release.name("chunks")) else "split_points")
            raise InputError(
                f"{options.spelled(name)} should spread {layers} layers over a multiple of {pp} chunks. "
                "Correct it."
            )
        return {"schedule": schedule, "vpp": len(split) // pp, **lighter_ends(split, notes)}
    first, last = (release.count(ours, least=-1024, otherwise=0) for ours in ("first_less", "last_less"))
    vpp = 1 if schedule in ("gpipe", "1f1b") else 2
    if each := release.count("chunk_layers", otherwise=0):
        vpp, spare = divmod(ceil((layers + first + last) / each), pp)
        if spare:
            raise InputError(
                f"{options.spelled(release.name('chunk_layers'))} {each} makes {vpp * pp + spare} chunks, "
                f"which pp {pp} does not divide. Change it."
            )
    return {"schedule": schedule, "vpp": vpp, "first_stage_less": first, "last_stage_less": last}


def _read_mesh(release: Release, call: Invocation) -> tuple[int, dict[str, Any]]:
    degrees = {name: release.count(name) for name in ("tp", "cp", "pp", "ep")}
    tp, ep, replica = degrees["tp"], degrees["ep"], degrees["tp"] * degrees["cp"] * degrees["pp"]
    copies, shard = release.count("replicate"), release.count("shard", least=-1)
    chips = call.chip_count(replica * copies * shard if shard > 0 else None)
    shard = shard if shard > 0 else data_parallel(chips, replica * copies)
    release.set_defaults({"shard": shard})
    if (release.options.text("training.data_parallel_type") or "").lower() == "ddp":
        copies, shard = shard, 1
    etp = release.count("etp", otherwise=tp if release.generation < V0_2 else 1)
    return chips, {
        **degrees,
        "dp": copies * shard,
        "shard": shard,
        "zero": release.options.choice(release.name("reshard"), {"default": 3, "always": 3, "never": 2}),
        "etp": tp if ep == 1 else etp,
        "sp": (release.is_on("sp") or release.generation < V0_3) and tp > 1,
    }


def _local_batch(release: Release, given: Given, pp: int, dp: int) -> int:
    """Without a pipeline it is the microbatch. A pipeline splits it into microbatches."""
    options, name = release.options, release.name("local_batch")
    if pp == 1:
        return options.count(name, flag="--micro-batch", given=given.micro_batch)
    implied = max(given.batch // dp, 1) if given.batch and options.peek(name) is None else None
    return options.count(name, flag="--batch" if options.peek(name) is None else None, given=implied)


def _micro_batch(release: Release, local_batch: int, pp: int) -> int:
    if pp == 1:
        return local_batch
    if release.generation > OF_2024 and not release.options.has(release.name("microbatches")):
        return release.count("micro_batch")
    microbatches = release.count("microbatches", otherwise=pp)
    if local_batch % microbatches:
        raise InputError(
            f"{release.name('local_batch')} is {local_batch}, which the pipeline's {microbatches} "
            "microbatches do not divide. Change it."
        )
    return local_batch // microbatches


def read(call: Invocation) -> Reading:
    options, given, notes = _gather(call), call.given, list[str]()
    release = Release.of(options)
    release.set_defaults()
    stated, switches = (
        _read_flavor(release) if release.generation < V0_3 else _read_code(release, call, notes)
    )
    model = given.model or stated
    if model is None:
        raise InputError(
            "its model is not among the presets. Pass --model, with its config.json.", field="model"
        )
    chips, layout = _read_mesh(release, call)
    pp, dp = layout["pp"], layout["dp"]
    local_batch = _local_batch(release, given, pp, dp)
    batch = batch_of(options, "training.global_batch_size", given, local_batch * dp)
    if pp > 1 and batch > local_batch * dp:
        notes.append("It fills and drains the pipeline several times a step; one long pipeline is priced.")
    if pp > 1 and release.text("reshard") == "always":
        notes.append("It gathers weights for every microbatch: slower than priced, but with less memory.")
    layout |= _read_pipeline(release, model.layers, pp, notes)
    layout["micro_batch"] = given.micro_batch or _micro_batch(release, local_batch, pp)
    seq_len = options.count(release.name("seq_len"), flag="--seq-len", given=given.seq_len)
    workload = {"seq_len": seq_len, "global_batch": batch}
    reading = Reading(stated, {"chips": chips}, workload, layout, {}, options, notes)
    read_recipe(reading, release, switches, model, call)
    return reading
