"""What a trainer declares, and the rules that several of them share."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from meshplan.spec.columns import SCHEDULES, Array, Layouts
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Framework, Precision, Recompute, Schedule, Stack, Workload
from meshplan.spec.model import Model

# A mask that is True where the rule holds, and the words that follow "<trainer> needs".
Rule = tuple[Array, str]
Rules = Callable[[Model, Workload, Hardware, Layouts], Iterator[Rule]]


@dataclass(frozen=True)
class Trainer:
    """The rules say what is legal. The tuples say what a search should try when nothing is pinned."""

    name: str
    framework: Framework  # the `stack.framework` of the jobs that it runs
    title: str
    version: str
    rules: Rules
    precisions: tuple[Precision, ...]
    zero_stages: tuple[int, ...]
    schedules: tuple[Schedule, ...]
    recomputes: tuple[Recompute, ...]
    hybrid_sharding: bool
    tp_overlap: bool
    stack: Mapping[str, object]
    for_tpus: bool = False
    stack_rules: Callable[[Stack, Layouts], Iterator[Rule]] = lambda stack, layouts: iter(())

    def all_rules(
        self, model: Model, workload: Workload, chip: Hardware, stack: Stack, layouts: Layouts
    ) -> Iterator[Rule]:
        """`stack.tp_overlap` is not read: each layout has its own."""
        yield from self.rules(model, workload, chip, layouts)
        yield from self.stack_rules(stack, layouts)

    def default_on(self, chip: Hardware) -> bool:
        return self.for_tpus == (chip.fabric == "torus")

    def unsupported(self, model: Model, chip: Hardware, workload: Workload) -> str | None:
        """Why no layout at all would run."""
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
    """Only the chunks with the embedding and the loss may go without a layer."""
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
