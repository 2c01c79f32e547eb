"""Layouts and recipes in words."""

from collections.abc import Iterator, Sequence
from typing import Any

from meshplan.errors import listed
from meshplan.spec.job import Job, Layout
from meshplan.spec.recipe import SWITCHES
from meshplan.trainers.presets import recipe_in_effect, recipe_of

_SPLITS = {
    "dp": "the batch",
    "tp": "each matrix",
    "cp": "each sequence",
    "pp": "the layers",
    "ep": "the experts",
    "etp": "each expert",
}
# The keys of a recipe that do not read well as "key value".
_PHRASES = {
    "optimizer": "{} optimizer",
    "master_weights": "{} master weights",
    "optimizer_state": "{} optimizer state",
    "gradients": "{} gradients",
    "gradient_traffic": "gradients sent in {}",
    "loss": "{} loss",
    "dispatcher": "{} dispatcher",
    "expert_kernels": "{} expert kernels",
    "routing": "{} routing",
    "cuda_graphs": "{} CUDA graphs",
    "cp_exchange": "{} cp exchange",
    "recompute_modules": "recompute {}",
}
_NAMES = {"cuda_graphs": "CUDA graphs", "reduce_each_microbatch": "gradient reduction each microbatch"}


def _is_off(value: Any) -> bool:
    return not value or value == "none"


def _name(key: str) -> str:
    return _NAMES.get(key, key.replace("_", " "))


def _switch_text(key: str, value: Any) -> str:
    if _is_off(value):
        return f"no {_name(key)}"
    if value is True:
        return _name(key)
    if key == "lora":
        adapters = f"LoRA of rank {value.rank} on {'+'.join(value.targets)} over a {value.base} base"
        return f"{adapters} with fp32 activations" if value.fp32_activations else adapters
    phrase = _PHRASES.get(key, _name(key) + " {}")
    return phrase.format("+".join(value) if isinstance(value, tuple) else value)


def _layers(number: int) -> str:
    return "1 layer" if number == 1 else f"{number} layers"


def _pipeline_words(layout: Layout) -> Iterator[str]:
    if layout.vpp > 1 and layout.schedule in ("interleaved", "zero-bubble"):
        yield f"{layout.schedule} with {layout.vpp} chunks a stage"
    else:
        yield f"{layout.schedule} schedule"
    first, last = layout.first_stage_less, layout.last_stage_less
    ends = {"end stages": first} if first == last else {"first stage": first, "last stage": last}
    for stage, layers_off in ends.items():
        if layers_off:
            yield f"{stage} {_layers(abs(layers_off))} {'lighter' if layers_off > 0 else 'heavier'}"


def _recompute_text(job: Job) -> str:
    if job.layout.recompute == "full":
        layers = job.recipe.recompute_layers
        return f"recompute {_layers(layers)}" if layers else "recompute all layers"
    modules = recipe_of(job).recompute_modules
    return _switch_text("recompute_modules", modules) if modules else "selective recomputation"


def _detail_words(job: Job) -> Iterator[str]:
    layout = job.layout
    if layout.dp * layout.cp > 1:
        groups = f" in groups of {layout.shard}" if layout.shard < layout.dp else ""
        yield f"ZeRO-{layout.zero}{groups}" if layout.zero else "no sharding"
    yield f"microbatch {layout.micro_batch}"
    if layout.pp > 1:
        yield from _pipeline_words(layout)
    if layout.tp > 1 and not layout.sp:
        yield "no sequence parallelism"
    if layout.tp > 1 and job.stack.tp_overlap:
        yield "tp overlap"
    if layout.recompute != "none":
        yield _recompute_text(job)
    in_effect = recipe_in_effect(job)
    for key, value in job.recipe.stated().items():
        if key in SWITCHES and not key.startswith("recompute_") and in_effect[key] is not None:
            yield _switch_text(key, value)


def degrees_text(job: Job) -> str:
    degrees = [f"{key}{degree}" for key in _SPLITS if (degree := getattr(job.layout, key)) > 1]
    return " ".join(degrees) or "one chip"


def details_text(job: Job) -> str:
    """All of a layout but its degrees, and the switches that the job states."""
    return ", ".join(_detail_words(job))


def layout_text(job: Job) -> str:
    return f"{degrees_text(job)}, {details_text(job)}"


def recipe_text(job: Job) -> str:
    """The job's whole recipe, with its trainer's usual values filled in."""
    recipe = {key: value for key, value in recipe_in_effect(job).items() if value is not None}
    on = [_switch_text(key, value) for key, value in recipe.items() if not _is_off(value)]
    off = [_name(key) for key, value in recipe.items() if _is_off(value)]
    return f"Recipe: {', '.join(on)}." + (f" Not used: {', '.join(off)}." if off else "")


def degrees_key(jobs: Sequence[Job]) -> str:
    """What the degrees in these layouts mean, as a sentence; or nothing, if there are none."""
    used = [key for key in _SPLITS if any(getattr(job.layout, key) > 1 for job in jobs)]
    meanings = [f"{key} {'' if at else 'splits '}{_SPLITS[key]}" for at, key in enumerate(used)]
    return "".join(map(str, listed(meanings))) + "." if used else ""


def key_text(jobs: Sequence[Job]) -> str:
    """The key to a table of these layouts."""
    columns = "MFU is the share of peak FLOP/s in use. GiB is memory needed/usable."
    return f"Key: {degrees_key(jobs)} {columns}".replace("  ", " ")
