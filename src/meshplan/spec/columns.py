"""Many layouts and recipes at once. Every column is an array, and all of them broadcast together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self, get_args

import numpy as np
from numpy.typing import NDArray

from meshplan.spec.job import Job, Recompute, Schedule
from meshplan.spec.recipe import CHOICES, Lora, Recipe

Array = NDArray[Any]

RECOMPUTES: tuple[Recompute, ...] = get_args(Recompute)
NO_RECOMPUTE, SELECTIVE, FULL = range(3)
SCHEDULES: tuple[Schedule, ...] = get_args(Schedule)
GPIPE, ONE_F_ONE_B, INTERLEAVED, ZERO_BUBBLE, ZBV, DUALPIPE = range(6)


@dataclass(frozen=True)
class Layouts:
    """The fields of `Layout`, and `Stack.tp_overlap`, which a search also varies.

    `recompute` and `schedule` are indices into RECOMPUTES and SCHEDULES.
    """

    dp: Array
    tp: Array
    cp: Array
    pp: Array
    ep: Array
    etp: Array
    zero: Array
    shard: Array
    sp: Array
    vpp: Array
    micro_batch: Array
    recompute: Array
    schedule: Array
    first_stage_less: Array
    last_stage_less: Array
    tp_overlap: Array

    @classmethod
    def of(cls, jobs: Sequence[Job]) -> Self:
        coded = {
            "recompute": [RECOMPUTES.index(job.layout.recompute) for job in jobs],
            "schedule": [SCHEDULES.index(job.layout.schedule) for job in jobs],
            "tp_overlap": [job.stack.tp_overlap for job in jobs],
        }
        return cls(
            **{
                field.name: np.array(
                    coded.get(field.name) or [getattr(job.layout, field.name) for job in jobs]
                )
                for field in fields(cls)
            }
        )


_BITS = {key: {name: 1 << place for place, name in enumerate(names)} for key, names in CHOICES.items()}


def coded(key: str, value: Any) -> Any:
    """A recipe's value as a number, so that it can go in an array.

    Each name that a key allows is one bit, so a list of names is a bit mask. A key that is left out is 0.
    """
    if value is None or key not in _BITS:
        return value or 0
    return sum(_BITS[key][name] for name in ((value,) if isinstance(value, str) else value))


@dataclass(frozen=True)
class Recipes:
    """The fields of a resolved `Recipe`, as `coded` numbers. Read names with `has` or `pick`."""

    sharded_by: Array
    optimizer: Array
    master_weights: Array
    optimizer_state: Array
    gradients: Array
    gradient_traffic: Array
    reduce_each_microbatch: Array
    fp8_weights: Array
    fp8_attention: Array
    loss: Array
    loss_parallel: Array
    fused_kernels: Array
    dispatcher: Array
    expert_kernels: Array
    ep_overlap: Array
    routing: Array
    capacity_factor: Array
    cuda_graphs: Array
    cp_exchange: Array
    offload: Array
    offload_share: Array
    recompute_layers: Array
    recompute_modules: Array
    lora_rank: Array
    lora_targets: Array
    lora_base: Array
    lora_fp32_activations: Array

    @classmethod
    def of(cls, recipes: Sequence[Recipe]) -> Self:
        rows = [
            vars(each) | {f"lora_{key}": getattr(each.lora, key, None) for key in Lora.model_fields}
            for each in recipes
        ]
        return cls(*(recipe_column(key.name, [row[key.name] for row in rows]) for key in fields(cls)))

    def has(self, key: str, *names: str) -> Array:
        """For each job, whether its value of the key is one of these names, or a list that has one."""
        found: Array = (getattr(self, key) & coded(key, names)) > 0
        return found

    def pick(self, key: str, numbers: Mapping[str, Any]) -> Any:
        """For each job, the number that goes with its value of the key. 0 for a value that is not listed."""
        return sum(self.has(key, name) * number for name, number in numbers.items())


_FLAGS = {key for key, field in Recipe.model_fields.items() if field.annotation == bool | None}


def recipe_column(key: str, values: Sequence[Any]) -> Array:
    is_flag = key in _FLAGS or key == "lora_fp32_activations"
    return np.array([coded(key, value) for value in values], dtype=bool if is_flag else None)


def decoded(key: str, number: Any) -> Any:
    """The inverse of `coded`."""
    if key not in _BITS:
        return number if key in _FLAGS else number or None
    names = tuple(name for name, bit in _BITS[key].items() if number & bit)
    return (
        names
        if key == "offload"
        else (names or None)
        if key == "recompute_modules"
        else next(iter(names), None)
    )
