"""The profiler traces of one run, with the time of each kind of work beside its estimate."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from math import ceil
from statistics import fmean
from typing import Self

from meshplan.catalog.hardware import hardware_named
from meshplan.diagnosis.activity import (
    ATTENTION,
    IDLE,
    MATMULS,
    OTHER,
    TRAFFIC,
    Activity,
    activity_of,
    typical,
)
from meshplan.diagnosis.baseline import Baseline
from meshplan.diagnosis.collectives import Collectives, collectives_of
from meshplan.diagnosis.result import Device, StepPart
from meshplan.errors import InputError
from meshplan.readers.devices import check_device, chip_named_in
from meshplan.readers.stream import Progress, Source
from meshplan.readers.text import naming
from meshplan.readers.traces import Trace, read_trace
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Job

_ORDER = (MATMULS, ATTENTION, OTHER, *TRAFFIC.values(), IDLE)
# Where each key of an estimate's breakdown shows in a trace. Any other is among the other kernels.
_PART_OF = {role: name for role, name in TRAFFIC.items() if role} | {
    "matmul": MATMULS,
    "attention": ATTENTION,
    "bubble": TRAFFIC["pp"],
    "launch": IDLE,
    "stragglers": IDLE,
}
_PARTS_OF_PASSES = {OTHER: "computation", TRAFFIC["pp"]: "pipeline traffic", IDLE: "idle and bubble"}


@dataclass(frozen=True)
class Traced:
    kind: str  # as in `Trace`
    activities: tuple[Activity, ...]
    chip: Hardware | None
    world_size: int | None
    notes: tuple[str, ...]
    baseline: Baseline | None

    @classmethod
    def read(cls, sources: Sequence[Source], baseline: Baseline | None, progress: Progress | None) -> Self:
        activities: list[Activity] = []
        notes, kinds, ranks, trace = list[str](), set[str](), dict[int, str](), None
        for source in sources:
            trace = read_trace(source, progress)
            kinds.add(trace.kind)
            notes += trace.notes
            with naming(trace.name):
                if len(kinds) > 1:
                    raise InputError(
                        "it is another kind of trace than those before it. Give one run's traces."
                    )
                if baseline:
                    _check_against(trace, baseline.job)
                for timeline in trace.timelines:
                    if timeline.rank in ranks:
                        raise InputError(
                            f"rank {timeline.rank} is also in {ranks[timeline.rank]}. "
                            "Give one file for each rank, all of the same steps."
                        )
                    if timeline.rank is not None:
                        ranks[timeline.rank] = trace.name
                    activities.append(_staged(activity_of(timeline), baseline))
            trace = replace(trace, timelines=())  # frees its memory before the next is read
        assert trace
        activities.sort(key=lambda each: (each.rank is None, each.rank or 0))
        named = chip_named_in(trace.device_name)
        chip = baseline.chip if baseline else hardware_named(named) if named else None
        if trace.kind == "operators":
            notes.append("The traces have no GPU kernels, so the CPU's operators stand in for them.")
        if not all(each.marks_steps for each in activities):
            notes.append(
                "The trace marks no steps, so all of it is taken as one. Call the profiler's step()."
            )
        return cls(trace.kind, tuple(activities), chip, trace.world_size, tuple(notes), baseline)

    @property
    def step_s(self) -> float:
        return typical(typical(each.step) for each in self.activities)

    @property
    def marks_steps(self) -> bool:
        return all(each.marks_steps for each in self.activities)

    @property
    def series(self) -> list[tuple[int, float]]:
        return list(enumerate(self.activities[0].step.tolist(), 1)) if self.marks_steps else []

    @cached_property
    def collectives(self) -> Collectives:
        return collectives_of(self.activities)

    def devices(self) -> tuple[Device, ...]:
        waiting = self.collectives.waiting_s
        return tuple(
            Device(each.rank, each.stage, each.span_s, each.busy_s, each.exposed_s, waiting.get(place))
            for place, each in enumerate(self.activities)
        )

    @cached_property
    def parts(self) -> dict[str, StepPart]:
        measured = {
            name: fmean(
                float(each.parts[name].mean()) if name in each.parts else 0.0 for each in self.activities
            )
            for name in _ORDER
        }
        names = _PARTS_OF_PASSES if self.kind == "passes" else {}
        comparable = self.baseline and self.kind == "kernels" and self.marks_steps
        expected = _expected(self.baseline, measured) if self.baseline and comparable else {}
        return {
            name: StepPart(
                names.get(name, name), max(time, 0.0), expected.get(name, 0.0) if expected else None
            )
            for name, time in measured.items()
            if time > 1e-9 or expected.get(name)
        }

    def excess_s(self, *names: str) -> float:
        """Beyond the expected, or all of it where nothing is expected."""
        parts = [self.parts[name] for name in names if name in self.parts]
        return sum(part.measured_s - (part.expected_s or 0) for part in parts)

    def nodes_of(self, members: Sequence[int], size: int) -> int:
        assert self.chip
        domain = self.chip.scale_up_domain
        if members:
            return len({rank // domain for rank in members})
        return min(size, ceil((self.world_size or size) / domain))  # spread as widely as it can be


def _check_against(trace: Trace, job: Job) -> None:
    check_device(trace.device_name, job.cluster.hardware_name)
    if trace.world_size not in (None, job.cluster.chips):
        raise InputError(
            f"it is of a run on {trace.world_size:,} ranks, but the job has {job.cluster.chips:,} chips. "
            "Correct the job, or give the traces of this job."
        )


def _staged(activity: Activity, baseline: Baseline | None) -> Activity:
    """Megatron, torchtitan and DeepSpeed all number their ranks stage by stage."""
    if activity.stage is not None or activity.rank is None or not baseline or baseline.job.layout.pp == 1:
        return activity
    return replace(activity, stage=activity.rank * baseline.job.layout.pp // baseline.job.cluster.chips)


def _expected(baseline: Baseline, measured: dict[str, float]) -> dict[str, float]:
    """The estimate, in a trace's parts. Recomputation is spread over the work that it repeats."""
    breakdown = asdict(baseline.plan.estimate.breakdown_s)
    again, redone = breakdown.pop("recompute"), ("matmul", "attention", "memory_bound")
    work = sum(breakdown[key] for key in redone)
    expected: dict[str, float] = defaultdict(float)
    for key, time in breakdown.items():
        part = _PART_OF.get(key, OTHER)
        if part in TRAFFIC.values() and measured[TRAFFIC[None]] and not measured[part]:
            part = TRAFFIC[None]
        expected[part] += time * (1 + again / work * (key in redone))
    return expected
