"""The step times that one kind of log line gives, with warm-up and repeated lines left out."""

import random
from collections import deque
from statistics import median

from meshplan.readers.log_lines import Kind, Step
from meshplan.spec.job import Job

MAX_SAMPLES = 100_000  # past this, the median is that of a uniform sample, and only the latest steps are kept
_COARSE_WINDOW_S = 20  # a clock of whole seconds is read no more often, which keeps its error under 5%
_TQDM_DECAY = 0.7  # the weight that tqdm's moving average gives to the past
_TIMESTAMP_SLACK_S = 2  # timestamps are often whole seconds


class StepSeries:
    """A step counts once, where it first appears, however many ranks print it."""

    def __init__(self, kind: Kind, job: Job | None, first: Step, *, is_rerun: bool = False) -> None:
        self.kind, self.job, self.is_rerun = kind, job, is_rerun
        self.last = first
        self.times: list[float] = []  # seconds a step, for the median
        self.latest: deque[tuple[int, float]] = deque(maxlen=MAX_SAMPLES)  # step numbers and seconds
        self.count = self.warm_up = self.other_batches = 0
        self.count_at_failure = 0  # how many steps had been timed at the last out-of-memory error
        self.rerun: StepSeries | None = None  # steps that appear again, as after a restart
        self._opening: tuple[int, float] | None = None  # the first timed line, which may span the warm-up
        self._log_interval = 0
        self._timestamps_agree = False
        self._random = random.Random(0)
        self._record(first, None)

    def add(self, step: Step) -> None:
        previous = self.last
        if step.number < previous.number and not self.is_rerun:
            self._add_to_rerun(step)
        too_soon = self.kind.unit == "coarse clock" and step.value < previous.value + _COARSE_WINDOW_S
        if step.number > previous.number and not too_soon:
            self.last = step
            self._record(step, previous)

    def _add_to_rerun(self, step: Step) -> None:
        if self.rerun:
            self.rerun.add(step)
        else:
            self.rerun = StepSeries(self.kind, self.job, step, is_rerun=True)

    def _record(self, step: Step, previous: Step | None) -> None:
        time = self._seconds(step, previous)
        if self.job and step.batch not in (None, self.job.workload.global_batch):
            self.other_batches += 1
        elif step.number <= 1:  # MaxText counts from 0, and its step 1 is falsely short
            self.warm_up += 1
        elif not 1e-6 < time < 1e6:
            return
        elif previous is None:
            self._opening = step.number, time
        else:
            self._log_interval = self._log_interval or step.number - previous.number
            self._keep(time)
            self.latest.append((step.number, time + self._untimed_s(step, previous, time)))

    def _seconds(self, step: Step, previous: Step | None) -> float:
        """The mean step time since the previous line, or 0 where it cannot be known."""
        match self.kind.unit:
            case "clock" | "coarse clock" if previous:
                return (step.value - previous.value) / (step.number - previous.number)
            case "bar" if previous:
                return _bar_seconds(step, previous)
            case "mean steps/s":
                return step.value and 1 / step.value
            case "tokens/s/chip" if self.job:
                return step.value and self.job.workload.tokens / self.job.cluster.chips / step.value
            case "sequences/s" if self.job:
                return step.value and self.job.workload.global_batch / step.value
            case "seconds":
                return step.value
        return 0

    def _untimed_s(self, step: Step, previous: Step, time: float) -> float:
        """Megatron stops its timer while it saves and evaluates, so only its timestamps show those pauses."""
        if step.printed_at is None or previous.printed_at is None:
            return 0
        steps = step.number - previous.number
        untimed = step.printed_at - previous.printed_at - time * steps
        trusted, self._timestamps_agree = self._timestamps_agree, abs(untimed) <= _TIMESTAMP_SLACK_S
        return untimed / steps if trusted and untimed > _TIMESTAMP_SLACK_S else 0

    def _keep(self, time: float) -> None:
        self.count += 1
        if len(self.times) < MAX_SAMPLES:
            self.times.append(time)
        elif (slot := int(self._random.random() * self.count)) < MAX_SAMPLES:
            self.times[slot] = time

    def close(self) -> None:
        """The first line is warm-up if it averages over the run's start, or is slow as after a restart."""
        if self._opening is None:
            return
        number, time = self._opening
        if self.times and (number <= self._log_interval or time > 1.25 * median(self.times)):
            self.warm_up += 1
        else:
            self._keep(time)
            if self.count <= MAX_SAMPLES:
                self.latest.appendleft(self._opening)


def _bar_seconds(step: Step, previous: Step) -> float:
    """tqdm's clock is too coarse for one step, so recover the step's own time from its moving average."""
    steps, elapsed, time = step.number - previous.number, step.value - previous.value, step.smoothed_s
    if steps == 1:
        now, before = (each.smoothed_s * (1 - _TQDM_DECAY**each.number) for each in (step, previous))
        time = (now - _TQDM_DECAY * before) / (1 - _TQDM_DECAY)
    agrees_with_clock = time > 0 and abs(time * steps - elapsed) <= 1.05
    return time if agrees_with_clock else elapsed / steps
