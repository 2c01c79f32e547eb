"""What any trainer needs of a layout and a recipe. Each trainer's own rules are in `meshplan.trainers`."""

from __future__ import annotations

from math import gcd
from typing import TYPE_CHECKING

from meshplan.errors import InputError
from meshplan.spec.base import divisors, nearest_options
from meshplan.spec.precision import NUMBER_FORMATS
from meshplan.spec.recipe import EXPERT_KEYS, QUANTISED_KEYS, Recipe
from meshplan.spec.stages import FIXED_VPP, chunk_layers

if TYPE_CHECKING:
    from meshplan.spec.job import Job, Layout, Stack, Workload
    from meshplan.spec.model import Model


def check_layout(job: Job) -> None:
    """Raise InputError, naming the degrees that would work, unless the layout can exist."""
    _check_degrees(job)
    _check_experts(job)
    _check_batch(job)
    _check_pipeline(job)


def _check_degrees(job: Job) -> None:
    layout, chips, heads = job.layout, job.cluster.chips, job.model.heads
    if heads % layout.tp:
        working = nearest_options(divisors(gcd(heads, chips)), layout.tp)
        raise InputError(
            f"layout.tp is {layout.tp}, which does not divide the model's {heads} heads. "
            f"On {chips} chips use one of {working}.",
            field="layout.tp",
        )
    replica = layout.tp * layout.cp * layout.pp
    if layout.dp * replica != chips:
        fix = f"Use dp {chips // replica}." if chips % replica == 0 else f"Make tp × cp × pp divide {chips}."
        raise InputError(
            f"layout: dp {layout.dp} × tp {layout.tp} × cp {layout.cp} × pp {layout.pp} is "
            f"{layout.dp * replica} chips, but cluster.chips is {chips}. {fix}",
            field="layout.dp",
        )
    if layout.dp % layout.shard:
        raise InputError(
            f"layout.shard is {layout.shard}, which does not divide dp {layout.dp}. "
            f"Use one of {nearest_options(divisors(layout.dp), layout.shard)}.",
            field="layout.shard",
        )
    if job.workload.seq_len % layout.cp:
        raise InputError(
            f"layout.cp is {layout.cp}, which does not divide seq_len {job.workload.seq_len}. "
            f"Use one of {nearest_options(divisors(gcd(job.workload.seq_len, chips)), layout.cp)}.",
            field="layout.cp",
        )


def _check_experts(job: Job) -> None:
    layout, moe = job.layout, job.model.moe
    if moe is None:
        if layout.ep > 1 or layout.etp > 1:
            raise InputError(
                f"layout.ep is {layout.ep} and layout.etp is {layout.etp}, but the model has no experts. "
                "Leave both out.",
                field="layout.ep",
            )
        return
    stage_chips = layout.dp * layout.tp * layout.cp
    if stage_chips % layout.etp:
        raise InputError(
            f"layout.etp is {layout.etp}, which does not divide the {stage_chips} chips of a stage. "
            f"Use one of {nearest_options(divisors(stage_chips), layout.etp)}.",
            field="layout.etp",
        )
    common = gcd(moe.experts, stage_chips // layout.etp)
    if common % layout.ep:
        raise InputError(
            f"layout.ep is {layout.ep}, but it must divide both the {moe.experts} experts and "
            f"dp × tp × cp / etp = {stage_chips // layout.etp}. "
            f"Use one of {nearest_options(divisors(common), layout.ep)}.",
            field="layout.ep",
        )


def _check_batch(job: Job) -> None:
    layout, batch = job.layout, job.workload.global_batch
    if batch % layout.dp:
        above = (batch // layout.dp + 1) * layout.dp
        raise InputError(
            f"workload.global_batch is {batch}, which dp {layout.dp} does not divide. "
            f"Use a batch of {above}, or lower dp by raising tp, cp or pp.",
            field="workload.global_batch",
        )
    if batch // layout.dp % layout.micro_batch:
        raise InputError(
            f"layout.micro_batch is {layout.micro_batch}, which does not divide the {batch // layout.dp} "
            f"sequences of each data-parallel rank. "
            f"Use one of {nearest_options(divisors(batch // layout.dp), layout.micro_batch)}.",
            field="layout.micro_batch",
        )


def _check_pipeline(job: Job) -> None:
    layout, layers = job.layout, job.model.layers
    less = layout.first_stage_less, layout.last_stage_less
    if layout.pp == 1:
        if layout.vpp > 1 or any(less):
            raise InputError(
                "layout.vpp and uneven stages need a pipeline. Raise pp, or leave them out.",
                field="layout.vpp",
            )
        return
    needed = FIXED_VPP.get(layout.schedule, layout.vpp)
    if layout.vpp != needed:
        raise InputError(
            f"layout.vpp is {layout.vpp}, but the {layout.schedule} schedule has {needed} per rank. "
            f"Use vpp {needed}, or the interleaved schedule.",
            field="layout.vpp",
        )
    chunks = layout.pp * layout.vpp
    if chunks > 2 * layers + 2:
        raise InputError(
            f"layout: pp {layout.pp} × vpp {layout.vpp} is {chunks} chunks for {layers} layers. "
            f"Keep the product at or below {layers}.",
            field="layout.vpp",
        )
    if any(less) and min(chunk_layers(layers, chunks, *less)) < 0:
        raise InputError(
            f"layout.first_stage_less is {less[0]} and last_stage_less is {less[1]}, more than those of the "
            f"{chunks} chunks hold. Lower them, or lower pp × vpp.",
            field="layout.first_stage_less",
        )


_RECOMPUTE_KEYS = {"recompute_layers": "full", "recompute_modules": "selective"}


def implied_recompute(recipe: Recipe) -> str | None:
    """The kind of recomputation that recompute_layers (full) or recompute_modules (selective) implies."""
    return next((kind for key, kind in _RECOMPUTE_KEYS.items() if getattr(recipe, key)), None)


def modules_of(model: Model) -> tuple[str, ...]:
    """The modules that selective recomputation can name in this model."""
    return (
        "attention",
        "norms",
        "activation",
        *["mla_up"] * bool(model.mla or model.compressed),
        "mlp",
        *["moe"] * bool(model.moe),
    )


def check_recipe(recipe: Recipe, model: Model, workload: Workload, layout: Layout, stack: Stack) -> None:
    """Raise InputError for a key that this model, precision or kind of recomputation cannot have."""

    def refuse(key: str, why: str) -> InputError:
        value = getattr(recipe, key)
        text = ", ".join(value) if isinstance(value, tuple) else str(value).lower()
        return InputError(f"recipe.{key} is {text}, but {why}", field=f"recipe.{key}")

    for key in recipe.stated():
        if key in EXPERT_KEYS and model.moe is None and getattr(recipe, key):
            raise refuse(key, f"{model.name} has no experts. Leave it out.")
        if (
            key in QUANTISED_KEYS
            and getattr(recipe, key)
            and not NUMBER_FORMATS[workload.precision].quantised
        ):
            raise refuse(key, f"the precision is {workload.precision}. Leave it out, or use precision fp8.")
        if key in _RECOMPUTE_KEYS:
            asked = layout.recompute if "recompute" in layout.model_fields_set else implied_recompute(recipe)
            if asked != _RECOMPUTE_KEYS[key]:
                raise refuse(
                    key, f"recompute is {asked}. Leave it out, or use recompute {_RECOMPUTE_KEYS[key]}."
                )
    if absent := set(recipe.recompute_modules or ()) - set(modules_of(model)):
        others = ", ".join(modules_of(model))
        raise refuse("recompute_modules", f"{model.name} has no {min(absent)}. Choose from {others}.")
    if (recipe.recompute_layers or 0) > (
        most := -(-(model.layers + 3) // layout.pp) if layout.pp > 1 else model.layers
    ):
        raise refuse(
            "recompute_layers", f"a stage has at most {most} layers. Lower it, or leave it out for all."
        )
    if recipe.offload_share and "activations" not in (recipe.offload or ()):
        raise refuse(
            "offload_share", "no activations are offloaded. Add offload activations, or leave it out."
        )
    if stack.bf16_gradients and recipe.gradients == "fp32":
        raise refuse("gradients", "stack.bf16_gradients is true. Give only one of them.")
