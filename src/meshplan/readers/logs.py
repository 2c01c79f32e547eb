"""A trainer's log: its steps, its peak memory, and what it says of trouble."""

from dataclasses import dataclass
from statistics import median

from meshplan.errors import InputError
from meshplan.formatting import seconds
from meshplan.readers.log_clues import CLUE_MARKERS, Clues
from meshplan.readers.log_lines import CLOCK_UNITS, KINDS, MEMORY, UNKNOWN_TRAINER, Kind, Step
from meshplan.readers.log_series import StepSeries
from meshplan.readers.log_settings import SETTINGS, check_settings, mismatch
from meshplan.readers.oom import OOM_MARKERS, OutOfMemory, messages_in, starts_message
from meshplan.readers.stream import Source, UnfinishedGzipError, line_blocks, lines_in, source_name
from meshplan.readers.text import naming
from meshplan.spec.job import Job, Measured

_MAX_BARS = 100  # progress bars of different lengths
_MAX_FAILURES = 100  # out-of-memory messages to choose the most detailed from
_RECOVERED_AFTER = 10  # timed steps after an out-of-memory error, which show that the run survived it

_MARKERS = tuple(
    dict.fromkeys(
        [marker for kind in KINDS for marker in kind.markers] + [each[0] for each in MEMORY + SETTINGS]
    )
)
_TWO_DEVICES_A_CHIP = ("tpu-v3", "tpu-v7")
_NO_STEPS = (
    "no step times were found. Give the standard output and error of the rank that prints progress (the "
    "last rank in Megatron). Looked for 'elapsed time per iteration' (Megatron), 'time_per_iteration_ms' "
    "(nanotron), 'train_step_timing' (NeMo), 'tps:' (torchtitan), 'completed step:' (MaxText), 'iter time', "
    "'step=' or 'CurrSamplesPerSec' (DeepSpeed), a progress bar (Hugging Face), and lines such as "
    "'step 12 loss 2.1 time 3.4s'."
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
    series: tuple[tuple[int, float], ...]  # step numbers, and mean seconds a step, pauses included

    @property
    def measured(self) -> Measured:
        kind = "allocated" if self.allocated_gib else "reserved" if self.reserved_gib else None
        memory = self.allocated_gib or self.reserved_gib
        return Measured.parse(
            {"step_time_s": self.step_time_s, "peak_memory_gib": memory, "memory_kind": kind}
        )


@dataclass(frozen=True)
class Log:
    """All that a log holds. The log of a run that failed may have no steps."""

    name: str
    timing: LogReading | str  # or why there is none
    clues: Clues
    out_of_memory: OutOfMemory | None
    notes: tuple[str, ...]


class _Scan:
    """One pass over a log."""

    def __init__(self, job: Job | None) -> None:
        self.job = job
        self.step = 0  # how far the run has come
        self.longest_bar_s = 0.0
        self.series: dict[tuple[int, int], StepSeries] = {}  # by the index in KINDS, and a bar's length
        self.readers = [(marker, index, kind) for index, kind in enumerate(KINDS) for marker in kind.markers]
        self.memory: dict[str, float] = {}
        self.stated: dict[str, str] = {}

    def read(self, line: str) -> None:
        for marker, index, kind in self.readers:
            if marker in line and (step := kind.read(line)):
                self._add(index, kind, step)
        for marker, pattern, kind_of_memory, scale in MEMORY:
            if marker in line and (found := pattern.search(line)):
                self.memory[kind_of_memory] = max(self.memory.get(kind_of_memory, 0), float(found[1]) * scale)
        for marker, pattern, setting in SETTINGS:
            if marker in line and (found := pattern.search(line)):
                self.stated[setting] = found[1]

    def _add(self, index: int, kind: Kind, step: Step) -> None:
        key = index, step.bar_length
        if series := self.series.get(key):
            series.add(step)
            if series.count == 1:  # it has a time, so the guesses that it outranks need not be read
                self.readers = [
                    each for each in self.readers if each[1] <= index or each[2].trainer != UNKNOWN_TRAINER
                ]
        elif kind.unit != "bar" or len(self.series) < _MAX_BARS:
            self.series[key] = StepSeries(kind, self.job, step)
        if kind.unit != "bar":
            self.step = step.number
        elif step.value >= self.longest_bar_s:  # a bar that has run for less time is an evaluation's
            self.step, self.longest_bar_s = step.number, step.value

    def note_failure(self) -> None:
        for series in self.series.values():
            series.count_at_failure = series.count

    def best(self) -> StepSeries | str:
        """The most trusted series, or why there is none. Of several bars, training's runs longest."""
        longest_last = sorted(self.series.items(), key=lambda each: each[1].last.value)
        of_kind = {index: series for (index, _), series in longest_last}
        why_none = ""
        for _, series in sorted(of_kind.items()):
            kind, batch = series.kind, series.last.batch
            series.close()
            if series.times:
                return series
            if self.job and batch not in (None, self.job.workload.global_batch):
                raise mismatch("workload.global_batch", batch, self.job)
            if not self.job and kind.unit in ("tokens/s/chip", "sequences/s"):
                why_none = f"the {kind.trainer} log gives rates, not times. Give the job too."
            elif kind.trainer != UNKNOWN_TRAINER:
                too_short = f"the {kind.trainer} log has no timed step past the warm-up."
                why_none = why_none or f"{too_short} Let it run for ten steps."
                if kind.unit not in CLOCK_UNITS:
                    break
        return why_none or _NO_STEPS

    def timing(self, best: StepSeries | str, name: str) -> LogReading | str:
        warnings = check_settings(self.stated, self.job) if self.job else []
        if isinstance(best, str):
            return f"{name}: {best}"
        if self.job:
            _check_tokens(best.last, self.job)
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


def read_log(source: Source, job: Job) -> LogReading:
    """Stream the log of a run of `job`. A log that states another model, batch or layout is refused."""
    scan, name = _Scan(job), source_name(source)
    for block in line_blocks(source):
        for line in lines_in(block, _MARKERS):
            scan.read(line)
    with naming(name):
        timing = scan.timing(scan.best(), name)
    if isinstance(timing, str):
        raise InputError(timing)
    return timing


def read_whole_log(source: Source, job: Job | None) -> Log:
    """As `read_log`, and also the lines that name a cause and the most detailed out-of-memory message."""
    scan, clues, name = _Scan(job), Clues(), source_name(source)
    failures, notes = list[OutOfMemory](), list[str]()
    try:
        for block in line_blocks(source):
            found = messages_in(block)
            failures += found[: _MAX_FAILURES - len(failures)]
            for line in lines_in(block, _MARKERS + CLUE_MARKERS + (OOM_MARKERS if found else ())):
                scan.read(line)
                clues.read(line, scan.step)
                if found and starts_message(line):
                    scan.note_failure()
    except UnfinishedGzipError:
        if not (scan.series or failures):
            raise
        notes.append(f"{name} is an unfinished gzip file. It was read as far as it goes.")
    with naming(name):
        best = scan.best()
        timing = scan.timing(best, name)
    steps_since = 0 if isinstance(best, str) else best.count - best.count_at_failure
    if failures and steps_since >= _RECOVERED_AFTER:
        failures = []
        notes.append(
            f"{name}: The run logged {steps_since:,} more steps after an out-of-memory error, so its speed "
            "is diagnosed. To diagnose the error, save its message in a file of its own."
        )
    return Log(name, timing, clues, max(failures, key=lambda each: each.detail, default=None), tuple(notes))


def _check_tokens(last: Step, job: Job) -> None:
    if last.tokens_per_device:
        devices = job.cluster.chips * (1 + job.cluster.hardware_name.startswith(_TWO_DEVICES_A_CHIP))
        expected = job.workload.tokens / devices
        if abs(last.tokens_per_device / expected - 1) > 0.01 + 0.001 / last.value:  # printed to a millisecond
            raise InputError(
                f"the log has {last.tokens_per_device:,.0f} tokens for each device and step, but the job has "
                f"{expected:,.0f}. Correct its global_batch, seq_len or chips."
            )


def _notes(series: StepSeries, stated: dict[str, str]) -> list[str]:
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
    if (rerun := series.rerun) and rerun.count >= 3:
        first, again = median(series.times), median(rerun.times)
        if abs(again / first - 1) > 0.05:
            notes.append(
                f"Its steps start over, and then take {seconds(again)} each. A step is timed where it first "
                "appears, so to use the later run, remove the lines before the restart."
            )
    if series.kind.trainer == UNKNOWN_TRAINER:
        source = "the time on each line" if unit == "seconds" else "the timestamps"
        notes.append(f"Step times are read from {source}, and each step is taken to be an optimizer step.")
    if unit == "tokens/s/chip" and "workload.global_batch" not in stated:
        notes.append("It gives tokens/s and no batch size, so the step time rests on the job's batch.")
    if unit == "sequences/s":
        notes.append("It has only CurrSamplesPerSec, which can be far off under gradient accumulation.")
    if unit == "bar" and "workload.global_batch" not in stated:
        notes.append(f"Its progress bar of {series.last.bar_length:,} is taken to count optimizer steps.")
    return notes
