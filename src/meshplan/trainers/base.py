"""The `Trainer` class, which each trainer's folder fills in, and the rules that several trainers share."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from meshplan.spec.columns import SCHEDULES, Array, Layouts, Recipes
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Framework, Precision, Recompute, Schedule, Stack, Workload
from meshplan.spec.model import Model

if TYPE_CHECKING:
    from meshplan.launch_files.config_format import ConfigFormat, Exporter

# An array that is True for each job that passes, and the end of the sentence "<trainer> needs ...".
Rule = tuple[Array, str]

OFFLOAD_NEEDS_ZERO_3 = "zero 3 to offload the weights: at zero 2, FSDP keeps them gathered on the chip"


@dataclass(frozen=True)
class Candidates:
    """Many layouts and recipes for one model and cluster, as arrays, so that a rule tests them all at once.

    Write a rule as plain array arithmetic, without `if` or `np.any` on a column of `layout` or `recipe`. The
    search applies rules before it has chosen every key, and sees from the shape of the result which keys a
    rule used. Take `tp_overlap` from `layout`, not from `stack`.
    """

    model: Model
    workload: Workload
    chip: Hardware
    chips: int
    slices: int | None
    stack: Stack
    layout: Layouts
    recipe: Recipes


@dataclass(frozen=True)
class Trainer:
    """`rules` say which jobs release `version` can run. The fields after them say what a search tries."""

    name: str  # also the name of its folder
    framework: Framework  # the `stack.framework` of the jobs that it runs
    title: str
    version: str
    rules: Callable[[Candidates], Iterator[Rule]]
    precisions: tuple[Precision, ...]
    zero_stages: tuple[int, ...]
    schedules: tuple[Schedule, ...]
    recomputes: tuple[Recompute, ...]
    hybrid_sharding: bool
    tp_overlap: bool
    stack: Mapping[str, object]
    # The values to try for keys of the recipe, preferred value first. Other keys keep the trainer's default.
    # The values of `recompute_layers` are fractions of a stage's layers.
    switches: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    # Values of the recipe's keys, or of `precision`, that no release has ever had. They are input errors.
    never: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    for_tpus: bool = False
    exports_like: str | None = None  # another trainer, whose exporter and rehearsal this one shares

    @property
    def export_package(self) -> str:
        return f"meshplan.trainers.{self.exports_like or self.name}"

    @property
    def formats(self) -> "tuple[ConfigFormat, ...]":
        """Imported on first use, as most commands neither read nor write launch files."""
        formats: tuple[ConfigFormat, ...] = import_module(f"meshplan.trainers.{self.name}.formats").FORMATS
        return formats

    @property
    def exporter(self) -> "Exporter":
        exporter: Exporter = import_module(f"{self.export_package}.write").EXPORTER
        return exporter

    def default_on(self, chip: Hardware) -> bool:
        """Whether a search on this chip tries the trainer without being asked to."""
        return self.for_tpus == (chip.fabric == "torus")

    def unsupported(self, model: Model, chip: Hardware, workload: Workload) -> str | None:
        """The reason that the trainer cannot run this workload in any layout, if there is one."""
        if chip.fabric == "torus" and not self.for_tpus:
            return f"{self.title} does not run on TPUs."
        if workload.precision not in self.precisions:
            return f"{self.title} trains in {' or '.join(self.precisions)}, not {workload.precision}."
        return None


def microbatches(workload: Workload, layouts: Layouts) -> Array:
    return np.asarray(np.maximum(workload.global_batch // (layouts.dp * layouts.micro_batch), 1))


def scheduled(layouts: Layouts, *schedules: Schedule) -> Array:
    return np.isin(layouts.schedule, [SCHEDULES.index(schedule) for schedule in schedules])


def even_splits(model: Model, workload: Workload, layouts: Layouts) -> Iterator[Rule]:
    """Tensor parallelism cuts matrices evenly, and fp8 kernels take widths in multiples of 16."""
    moe = model.moe
    widths = [("ffn", model.ffn, "tp")] if moe is None or moe.dense_layers else []
    if moe:
        widths += [("expert_ffn", moe.expert_ffn, "etp"), ("shared_ffn", moe.shared_ffn, "tp")]
    for name, width, degree in widths:
        unit = 16 if workload.precision == "fp8" and width % 16 == 0 else 1
        parts = " into multiples of 16, for fp8" if unit > 1 else ""
        yield width % (getattr(layouts, degree) * unit) == 0, f"{degree} to divide {name} {width}{parts}"


def whole_kv_heads(model: Model, layouts: Layouts) -> Iterator[Rule]:
    if model.mla is None:
        yield model.kv_heads % layouts.tp == 0, f"tp to divide the {model.kv_heads} key-value heads"


def sequence_splits(workload: Workload, layouts: Layouts) -> Iterator[Rule]:
    seq_len, cp = workload.seq_len, layouts.cp
    yield (cp == 1) | (seq_len % (2 * cp) == 0), f"2 × cp to divide seq_len {seq_len}"
    yield (
        np.logical_not(layouts.sp) | (seq_len % (cp * layouts.tp) == 0),
        f"tp × cp to divide seq_len {seq_len} under sequence parallelism",
    )


def filled_chunks(model: Model, layouts: Layouts) -> Iterator[Rule]:
    """Every pipeline chunk needs a layer, except the first (the embedding) and the last (the loss)."""
    first, last = layouts.first_stage_less, layouts.last_stage_less
    each = (model.layers + first + last) // (layouts.pp * layouts.vpp)
    yield (
        (each >= 1) & (each >= first) & (each >= last),
        f"the {model.layers} layers to fill all pp × vpp chunks",
    )


def overlapped_tp(chip: Hardware, layouts: Layouts) -> Iterator[Rule]:
    off = np.logical_not(layouts.tp_overlap) | (layouts.tp == 1)
    yield off | layouts.sp, "sequence parallelism (sp) for tp_overlap"
    reach = 1 if chip.fabric == "pcie" else chip.scale_up_domain
    yield off | (reach % layouts.tp == 0), "tp within one NVLink domain for tp_overlap"


def no_tp_overlap(layouts: Layouts) -> Rule:
    return np.logical_not(layouts.tp_overlap) | (layouts.tp == 1), "tp_overlap off"
