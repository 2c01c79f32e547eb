"""A trainer's log: its steps, its peak memory, and what it says of trouble."""

import random
from collections import deque
from dataclasses import dataclass
from statistics import median

from meshplan.errors import InputError
from meshplan.readers.log_clues import CLUE_MARKERS, Clues
from meshplan.readers.log_lines import KINDS, MEMORY, Kind, Step
from meshplan.readers.log_settings import SETTINGS, check_settings, mismatch
from meshplan.readers.oom import OutOfMemory, messages_in
from meshplan.readers.stream import Source, line_blocks, lines_in, source_name
from meshplan.readers.text import naming
from meshplan.spec.job import Job, Measured

MAX_SAMPLES = 100_000  # past this, the median is that of a uniform sample, and the series is the latest
_MAX_BARS = 100  # progress bars of different lengths
_COARSE_WINDOW_S = 20  # a clock of whole seconds is read no more often, which keeps its error under 5%
_BAR_MEMORY = 0.7  # the weight that tqdm's moving average gives to the past

_MARKERS = tuple(
    dict.fromkeys(
        [marker for kind in KINDS for marker in kind.markers] + [each[0] for each in MEMORY + SETTINGS]
    )
)
_TWO_DEVICES_A_CHIP = ("tpu-v3", "tpu-v7")
_NO_STEPS = (
    "no step times were found. Looked for 'elapsed time per iteration' (Megatron), 'time_per_iteration_ms' "
    "(nanotron), 'train_step_timing' (NeMo), 'tps:' (torchtitan), 'completed step:' (MaxText), 'iter time', "
    "'step=' or 'CurrSamplesPerSec' (DeepSpeed), and the Hugging Face Trainer's progress bar, which goes to "
    "standard error. Give the output of the rank that prints progress; in Megatron it is the last."
)


@dataclass(frozen=True)
class LogReading:
    trainer: str
    step_time_s: float  # the median
    steps: int  # logged steps behind the median
    warm_up_steps: int  # logged steps left out as warm-up
    allocated_gib: float | None  # the peak over all ranks that logged one
    reserved_gib: float | None
    notes: tuple[str, ...]  # what was assumed or left out, to tell the user
    series: tuple[tuple[int, float], ...]  # a step's number, and the mean seconds since the one before

    @property
    def measured(self) -> Measured:
        kind = "allocated" if self.allocated_gib else "reserved" if self.reserved_gib else None
        memory = self.allocated_gib or self.reserved_gib
        return Measured.parse(
            {"step_time_s": self.step_time_s, "peak_memory_gib": memory, "memory_kind": kind}
        )


@dataclass(frozen=True)
class Log:
    """All that a log holds. That of a run which failed may have no steps."""

    name: str
    timing: LogReading | str  # or why there is none
    clues: Clues
    out_of_memory: OutOfMemory | None


class _Series:
    """The steps that one kind of line reports, each counted once however many ranks print it."""

    def __init__(self, kind: Kind, job: Job | None) -> None:
        self.kind, self.job = kind, job
        self.first: Step | None = None
        self.last: Step | None = None
        self.times: list[float] = []
        self.latest: deque[tuple[int, float]] = deque(maxlen=MAX_SAMPLES)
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
        if previous and self.kind.unit == "coarse clock" and step.value < previous.value + _COARSE_WINDOW_S:
            return
        self.first, self.last = self.first or step, step
        time = self._seconds(step, previous)
        if self.job and step.batch not in (None, self.job.workload.global_batch):
            self.other_batches += 1
        elif step.number <= 1:  # MaxText counts from 0, and its step 1 is falsely short
            self.warm_up += 1
        elif 1e-6 < time < 1e6:
            if previous is None:
                self.opening = step.number, time
            else:
                self.interval = self.interval or step.number - previous.number
                self._keep(time)
                self.latest.append((step.number, time))

    def _seconds(self, step: Step, previous: Step | None) -> float:
        match self.kind.unit:
            case "clock" | "coarse clock":
                return (step.value - previous.value) / (step.number - previous.number) if previous else 0
            case "bar":
                return _bar_seconds(step, previous) if previous else 0
            case "mean steps/s":
                return step.value and 1 / step.value
            case "tokens/s/chip" if self.job:
                return step.value and self.job.workload.tokens / self.job.cluster.chips / step.value
            case "sequences/s" if self.job:
                return step.value and self.job.workload.global_batch / step.value
            case "seconds":
                return step.value
        return 0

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
                if self.count <= MAX_SAMPLES:
                    self.latest.appendleft(self.opening)


def _bar_seconds(step: Step, previous: Step) -> float:
    """A bar's clock is too coarse for one step and its rate is a moving average, which can be undone."""
    steps, elapsed, time = step.number - previous.number, step.value - previous.value, step.smoothed_s
    if steps == 1:
        now, before = (each.smoothed_s * (1 - _BAR_MEMORY**each.number) for each in (step, previous))
        time = (now - _BAR_MEMORY * before) / (1 - _BAR_MEMORY)
    return time if time > 0 and abs(time * steps - elapsed) <= 1.05 else elapsed / steps


class _Scan:
    """One pass over a log."""

    def __init__(self, job: Job | None) -> None:
        self.job = job
        self.step, self.longest_bar_s = 0, 0.0  # how far the run has come
        self.series: dict[tuple[int, int], _Series] = {}  # by the kind's place, and a bar's length
        self.readers = [(marker, place, kind) for place, kind in enumerate(KINDS) for marker in kind.markers]
        self.memory: dict[str, float] = {}
        self.stated: dict[str, str] = {}

    def read(self, line: str) -> None:
        for marker, place, kind in self.readers:
            if marker in line and (step := kind.read(line)):
                key = place, step.bar_length
                if key not in self.series and (kind.unit != "bar" or len(self.series) < _MAX_BARS):
                    self.series[key] = _Series(kind, self.job)
                if series := self.series.get(key):
                    series.add(step)
                    if step.value >= self.longest_bar_s or kind.unit != "bar":  # not an evaluation's bar
                        self.step = step.number
                        self.longest_bar_s = step.value if kind.unit == "bar" else self.longest_bar_s
        for marker, pattern, kind_of_memory, scale in MEMORY:
            if marker in line and (found := pattern.search(line)):
                self.memory[kind_of_memory] = max(self.memory.get(kind_of_memory, 0), float(found[1]) * scale)
        for marker, pattern, setting in SETTINGS:
            if marker in line and (found := pattern.search(line)):
                self.stated[setting] = found[1]

    def best(self) -> _Series | str:
        """The most trusted series, or why there is none. Of several bars, training's runs longest."""
        by_length = sorted(self.series.items(), key=lambda each: _last(each[1]).value)
        order = [series for _, series in sorted({place: each for (place, _), each in by_length}.items())]
        for each in order:
            each.close()
            if each.times:
                return each
            if self.job and _last(each).batch not in (None, self.job.workload.global_batch):
                raise mismatch("workload.global_batch", _last(each).batch, self.job)
            if not self.job and each.kind.unit in ("tokens/s/chip", "sequences/s"):
                return f"the {each.kind.trainer} log gives rates, not times. Give the job too."
            if each.kind.unit not in ("clock", "coarse clock", "bar"):
                break
        if order:
            trainer = order[0].kind.trainer
            return f"the {trainer} log has no timed step past the warm-up. Let it run for ten steps."
        return _NO_STEPS

    def timing(self, name: str) -> LogReading | str:
        with naming(name):
            best = self.best()
            warnings = check_settings(self.stated, self.job) if self.job else []
            if isinstance(best, str):
                return f"{name}: {best}"
            if self.job:
                _check_tokens(_last(best), self.job)
        return LogReading(
            trainer=best.kind.trainer,
            step_time_s=float(f"{median(best.times):.12g}"),
            steps=best.count,
            warm_up_steps=best.warm_up,
            allocated_gib=self.memory.get("allocated") or None,
            reserved_gib=self.memory.get("reserved") or None,
            notes=tuple(f"{name}: {note}" for note in warnings + _notes(best, self.stated)),
            series=tuple(best.latest),
        )


def _last(series: _Series) -> Step:
    assert series.last
    return series.last


def read_log(source: Source, job: Job) -> LogReading:
    """Stream the log of a run of `job`. A log that states another model, batch or layout is refused."""
    scan = _Scan(job)
    for block in line_blocks(source):
        for line in lines_in(block, _MARKERS):
            scan.read(line)
    timing = scan.timing(source_name(source))
    if isinstance(timing, str):
        raise InputError(timing)
    return timing


def read_whole_log(source: Source, job: Job | None) -> Log:
    """As `read_log`, and also the lines that name a cause and the fullest out-of-memory message."""
    scan, clues, failures = _Scan(job), Clues(), list[OutOfMemory]()
    for block in line_blocks(source):
        for line in lines_in(block, _MARKERS + CLUE_MARKERS):
            scan.read(line)
            clues.read(line, scan.step)
        if len(failures) < 100:
            failures += messages_in(block)
    name = source_name(source)
    return Log(name, scan.timing(name), clues, max(failures, key=lambda each: each.detail, default=None))


def _check_tokens(last: Step, job: Job) -> None:
    if last.tokens_per_device:
        devices = job.cluster.chips * (1 + job.cluster.hardware_name.startswith(_TWO_DEVICES_A_CHIP))
        expected = job.workload.tokens / devices
        if abs(last.tokens_per_device / expected - 1) > 0.01 + 0.001 / last.value:  # printed to a millisecond
            raise InputError(
                f"the log has {last.tokens_per_device:,.0f} tokens for each device and step, but the job has "
                f"{expected:,.0f}. Correct its global_batch, seq_len or chips."
            )


def _notes(series: _Series, stated: dict[str, str]) -> list[str]:
    notes, unit = [], series.kind.unit
    if unit == "mean steps/s":
        notes.append(
            "It has only train_steps_per_second, a rounded mean that includes start-up and pauses. "
            "Keep standard error too: the progress bar times every step."
        )
    elif series.count < 3:
        notes.append(f"Only {series.count} of its steps could be used. Ten or more give a steadier median.")
    if series.other_batches:
        notes.append(f"Left out {series.other_batches:,} steps at another batch size.")
    if series.goes_back:
        notes.append("Its steps start over. Each is taken from where it first appears.")
    if unit == "tokens/s/chip" and "workload.global_batch" not in stated:
        notes.append("It gives tokens/s and no batch size, so the step time rests on the job's batch.")
    if unit == "sequences/s":
        notes.append("It has only CurrSamplesPerSec, which can be far off under gradient accumulation.")
    if unit == "bar" and "workload.global_batch" not in stated:
        notes.append(f"Its progress bar of {_last(series).bar_length:,} is taken to count optimizer steps.")
    return notes
