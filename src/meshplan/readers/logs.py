"""Step time and peak memory from a Megatron, NeMo, torchtitan, MaxText or DeepSpeed log."""

import random
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from statistics import median

from meshplan.errors import InputError
from meshplan.readers.log_lines import KINDS, MEMORY, SETTINGS, Kind, Step
from meshplan.readers.stream import marked_lines
from meshplan.readers.text import name_of, naming
from meshplan.spec.job import Job, Measured

MAX_SAMPLES = 100_000  # past this, the median is that of a uniform sample

_MARKERS = tuple(
    dict.fromkeys(
        [marker for kind in KINDS for marker in kind.markers] + [each[0] for each in MEMORY + SETTINGS]
    )
)
_TWO_DEVICES_A_CHIP = ("tpu-v3", "tpu-v7")


@dataclass(frozen=True)
class LogReading:
    trainer: str
    step_time_s: float  # the median
    steps: int  # logged steps behind the median
    warm_up_steps: int  # logged steps left out as warm-up
    allocated_gib: float | None  # the peak over all ranks that logged one
    reserved_gib: float | None
    notes: tuple[str, ...]  # what was assumed or left out, to tell the user

    @property
    def measured(self) -> Measured:
        kind = "allocated" if self.allocated_gib else "reserved" if self.reserved_gib else None
        memory = self.allocated_gib or self.reserved_gib
        return Measured.parse(
            {"step_time_s": self.step_time_s, "peak_memory_gib": memory, "memory_kind": kind}
        )


class _Series:
    """The steps that one kind of line reports, each counted once however many ranks print it."""

    def __init__(self, kind: Kind, job: Job) -> None:
        self.kind, self.job = kind, job
        self.first: Step | None = None
        self.last: Step | None = None
        self.times: list[float] = []
        self.count = self.warm_up = self.other_batches = 0
        self.opening: tuple[int, float] | None = None  # the first timed line, which may span the warm-up
        self.interval = 0
        self.goes_back = False
        self.chance = random.Random(0)

    def add(self, step: Step) -> None:
        previous = self.last
        if self.first and previous and step.number <= previous.number:
            self.goes_back |= step.number <= self.first.number and self.count > 2
            return
        self.first, self.last = self.first or step, step
        time = self._seconds(step, previous)
        if step.batch not in (None, self.job.workload.global_batch):
            self.other_batches += 1
        elif step.number <= 1:  # MaxText counts from 0, and its step 1 is falsely short
            self.warm_up += 1
        elif 1e-6 < time < 1e6:
            if previous is None:
                self.opening = step.number, time
            else:
                self.interval = self.interval or step.number - previous.number
                self._keep(time)

    def _seconds(self, step: Step, previous: Step | None) -> float:
        workload = self.job.workload
        match self.kind.unit:
            case "clock":
                return (step.value - previous.value) / (step.number - previous.number) if previous else 0
            case "tokens/s/chip":
                return step.value and workload.tokens / self.job.cluster.chips / step.value
            case "sequences/s":
                return step.value and workload.global_batch / step.value
        return step.value

    def _keep(self, time: float) -> None:
        self.count += 1
        if len(self.times) < MAX_SAMPLES:
            self.times.append(time)
        elif (slot := int(self.chance.random() * self.count)) < MAX_SAMPLES:
            self.times[slot] = time

    def close(self) -> None:
        """The first line is warm-up if it averages over the run's start, or is slow as after a restart."""
        if self.opening:
            number, time = self.opening
            if self.times and (number <= self.interval or time > 1.25 * median(self.times)):
                self.warm_up += 1
            else:
                self._keep(time)


def read_log(path: Path, job: Job) -> LogReading:
    """Stream the log of a run of `job`. A log that states another batch, length or layout is refused."""
    series = [_Series(kind, job) for kind in KINDS]
    readers = [(marker, each) for each in series for marker in each.kind.markers]
    memory: dict[str, float] = {}
    stated: dict[str, int] = {}
    for line in marked_lines(path, _MARKERS):
        for marker, each in readers:
            if marker in line and (step := each.kind.read(line)):
                each.add(step)
        for marker, pattern, kind, scale in MEMORY:
            if marker in line and (found := pattern.search(line)):
                memory[kind] = max(memory.get(kind, 0), float(found[1]) * scale)
        for marker, pattern, key in SETTINGS:
            if marker in line and (found := pattern.search(line)):
                stated[key] = int(found[1])
    with naming(name_of(path)):
        best = _best(series)
        _check_against(job, best, stated)
    return LogReading(
        trainer=best.kind.trainer,
        step_time_s=float(f"{median(best.times):.12g}"),
        steps=best.count,
        warm_up_steps=best.warm_up,
        allocated_gib=memory.get("allocated") or None,
        reserved_gib=memory.get("reserved") or None,
        notes=tuple(f"{name_of(path)}: {note}" for note in _notes(best, stated)),
    )


def _best(series: list[_Series]) -> _Series:
    for each in series:
        each.close()
        if each.times:
            return each
        if each.last and each.last.batch not in (None, each.job.workload.global_batch):
            raise _mismatch("workload.global_batch", each.last.batch, each.job)
        if each.last and each.kind.unit != "clock":
            raise InputError(
                f"the {each.kind.trainer} log has no timed step past the warm-up. Let it run for ten steps."
            )
    raise InputError(
        "no step times were found. Looked for 'elapsed time per iteration' (Megatron), 'train_step_timing' "
        "(NeMo), 'tps:' (torchtitan), 'completed step:' (MaxText), and 'iter time', 'step=' or "
        "'CurrSamplesPerSec' (DeepSpeed). Give the output of the rank that prints progress; "
        "in Megatron it is the last."
    )


def _mismatch(key: str, value: object, job: Job) -> InputError:
    return InputError(
        f"the log has {key} {value}, but the job has {attrgetter(key)(job)}. "
        "Correct the job, or give the log of this job."
    )


def _check_against(job: Job, series: _Series, stated: dict[str, int]) -> None:
    for key, value in stated.items():
        if value != attrgetter(key)(job):
            raise _mismatch(key, value, job)
    if (last := series.last) and last.tokens_per_device:
        devices = job.cluster.chips * (1 + job.cluster.hardware_name.startswith(_TWO_DEVICES_A_CHIP))
        expected = job.workload.tokens / devices
        if abs(last.tokens_per_device / expected - 1) > 0.01 + 0.001 / last.value:  # printed to a millisecond
            raise InputError(
                f"the log has {last.tokens_per_device:,.0f} tokens for each device and step, but the job has "
                f"{expected:,.0f}. Correct its global_batch, seq_len or chips."
            )


def _notes(series: _Series, stated: dict[str, int]) -> list[str]:
    notes = []
    if series.count < 3:
        notes.append(f"Only {series.count} of its steps could be used. Ten or more give a steadier median.")
    if series.other_batches:
        notes.append(f"Left out {series.other_batches:,} steps at another batch size.")
    if series.goes_back:
        notes.append("Its steps start over. Each is taken from where it first appears.")
    if series.kind.unit == "tokens/s/chip" and "workload.global_batch" not in stated:
        notes.append("It gives tokens/s and no batch size, so the step time rests on the job's batch.")
    if series.kind.unit == "sequences/s":
        notes.append("It has only CurrSamplesPerSec, which can be far off under gradient accumulation.")
    return notes
