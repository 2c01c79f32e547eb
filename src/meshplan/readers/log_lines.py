"""What one line of a trainer's log says of a step's time and memory."""

import re
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Literal, NamedTuple

from meshplan.formatting import GIB

REAL = r"(\d{1,12}(?:\.\d*)?(?:[eE][-+]?\d{1,2})?)"
WHOLE = r"(\d{1,12})\b"


class Step(NamedTuple):
    """`value` is in the unit of the line's kind. `batch` is in sequences."""

    number: int
    value: float
    batch: int | None = None
    tokens_per_device: float | None = None
    bar_length: int = 0  # the total of a progress bar, which tells training from evaluation
    smoothed_s: float = 0  # the seconds a step that a progress bar shows
    printed_at: float | None = None  # the line's timestamp in seconds, where it can show a pause


_MEGATRON = re.compile(rf"elapsed time per iteration \((m?s)\):\s*{REAL}\s*[|/]")
_ITERATION = re.compile(r"iteration\s+(\d{1,12})\s*/")
_BATCH = re.compile(rf"global[ _]batch[ _]size[:=]\s*{WHOLE}")
_NEMO = re.compile(rf"train_step_timing(?: in s)?[:=]\s*{REAL}")
_GLOBAL_STEP = re.compile(rf"global_step[:=]\s*{REAL}")
_MAXTEXT = re.compile(rf"completed step:\s*{WHOLE},\s*seconds:\s*{REAL},")
_PER_DEVICE = re.compile(rf"Tokens/s/device:\s*{REAL},")
_TITAN = re.compile(rf"step:\s*{WHOLE}\s+loss:.{{0,200}}?[tw]ps:\s*(\d[\d,]{{0,15}}(?:\.\d+)?)\s")
_PIPELINE = re.compile(rf"steps:\s*{WHOLE}\s+loss:.{{0,40}}?iter time \(s\):\s*{REAL}\s")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d([,.]\d{1,6})?")
_DEEPSPEED_STEP = re.compile(r"\d[,.]\d{3}\].{0,200}?(?:global_| )step=(\d{1,12}),")
_RATE = re.compile(rf"CurrSamplesPerSec={REAL},")
_NANOTRON = re.compile(rf"iteration: {WHOLE}.{{0,200}}?time_per_iteration_ms: {REAL}([KM]?)\s*\|")
_NANOTRON_BATCH = re.compile(r"global_batch_size: (\d{1,3})\s*\|")  # a larger one is rounded
_CLOCK = r"((?:\d{1,6}:){1,2}\d\d)"
_BAR = re.compile(
    rf"\d%\|[^|]{{0,400}}\|\s*{WHOLE}/{WHOLE} \[{_CLOCK}<[^,\]]{{1,20}},\s*{REAL}\s?(s/it|it/s)[,\]]"
)
# The title of a bar that does not count optimizer steps, such as "Loading checkpoint shards: 50%|".
_OTHER_BAR = re.compile(
    r"(?:\bEpoch \d+|\b(?!train|step)[a-z]+\)?|(?:tokeniz|load|eval|valid|generat|proc)[^:\]]{0,60})"
    r":\s*\d+%\|",
    re.IGNORECASE,
)
_QUOTE = "['\"]?"  # Python's dictionaries and JSON differ, and newer releases quote numbers too
_IS = rf"{_QUOTE}\s*[:=]\s*{_QUOTE}"
_SWIFT_STEP = re.compile(rf"(?:global_step/max_steps|iteration){_IS}{WHOLE}/")
_SWIFT_CLOCK = re.compile(rf"elapsed_time{_IS}(?:(\d{{1,4}})d )?(?:(\d\d?)h )?(?:(\d\d?)m )?(\d\d?)s")
_FACTORY = re.compile(rf"current_steps{_IS}{WHOLE}.*?elapsed_time{_IS}(?:{WHOLE} days?, )?{_CLOCK}")
_MEAN_STEPS = re.compile(rf"train_steps_per_second{_IS}{REAL}")
# For trainers that are not known: "iter 12: loss 2.1, time 340ms" or "step 12 | loss 2.1 | step_time: 3.4s".
_ANY_STEP = re.compile(
    rf"(?<![\w/-])(?:global[_ ])?(?:step|iter|iteration){_QUOTE}\s*[:= ]\s*{WHOLE}(?!\.\d)", re.IGNORECASE
)
_ANY_TIME = re.compile(
    rf"(?:(?:step|iter|iteration)[_ ]time|(?:^|[|,]\s*|\d\s+)(?:time|dt)){_QUOTE}\s*[:= ]\s*{REAL}\s?(m?s)\b",
    re.IGNORECASE,
)
_NOT_TRAINING = re.compile(r"(?<![a-z])(?:eval|val|valid|validation|test)(?![a-z])", re.IGNORECASE)


def _timestamp(line: str) -> float | None:
    if not (found := _TIMESTAMP.search(line)):
        return None
    try:
        return (datetime.fromisoformat(found[0]) - datetime.min).total_seconds()
    except ValueError:
        return None


def _batch(line: str) -> int | None:
    found = _BATCH.search(line)
    return int(found[1]) if found else None


def _megatron(line: str) -> Step | None:
    if (time := _MEGATRON.search(line)) and (number := _ITERATION.search(line)):
        seconds = float(time[2]) / (1000 if time[1] == "ms" else 1)
        return Step(int(number[1]), seconds, _batch(line), printed_at=_timestamp(line[: number.start()]))
    return None


def _nemo(line: str) -> Step | None:
    if (time := _NEMO.search(line)) and (number := _GLOBAL_STEP.search(line) or _ITERATION.search(line)):
        return Step(int(float(number[1])), float(time[1]), _batch(line))
    return None


def _maxtext(line: str) -> Step | None:
    if found := _MAXTEXT.search(line):
        rate = _PER_DEVICE.search(line)
        return Step(int(found[1]), float(found[2]), None, float(rate[1]) * float(found[2]) if rate else None)
    return None


def _torchtitan(line: str) -> Step | None:
    found = _TITAN.search(line)
    return Step(int(found[1]), float(found[2].replace(",", ""))) if found else None


def _deepspeed_pipeline(line: str) -> Step | None:
    found = _PIPELINE.search(line)
    return Step(int(found[1]), float(found[2])) if found else None


def _deepspeed_clock(line: str) -> Step | None:
    if (number := _DEEPSPEED_STEP.search(line)) and (clock := _timestamp(line)):
        return Step(int(number[1]), clock)
    return None


def _deepspeed_rate(line: str) -> Step | None:
    if (rate := _RATE.search(line)) and (number := _GLOBAL_STEP.search(line)):
        return Step(int(float(number[1])), float(rate[1]))
    return None


def _nanotron(line: str) -> Step | None:
    if not (found := _NANOTRON.search(line)):
        return None
    batch, seconds = _NANOTRON_BATCH.search(line), float(found[2]) * {"": 1e-3, "K": 1, "M": 1e3}[found[3]]
    return Step(int(found[1]), seconds, int(batch[1]) if batch else None)


def _clock_seconds(clock: str) -> int:
    return sum(int(part) * 60**place for place, part in enumerate(reversed(clock.split(":"))))


def _progress_bar(line: str) -> Step | None:
    if not (found := _BAR.search(line)) or _OTHER_BAR.search(line, 0, found.start() + 3):
        return None
    rate = float(found[4])
    smoothed = rate if found[5] == "s/it" else rate and 1 / rate
    return Step(int(found[1]), _clock_seconds(found[3]), bar_length=int(found[2]), smoothed_s=smoothed)


def _swift(line: str) -> Step | None:
    if (number := _SWIFT_STEP.search(line)) and (clock := _SWIFT_CLOCK.search(line)):
        parts = zip(clock.groups("0"), (86400, 3600, 60, 1), strict=True)
        return Step(int(number[1]), sum(int(part) * unit for part, unit in parts))
    return None


def _llama_factory(line: str) -> Step | None:
    found = _FACTORY.search(line)
    return found and Step(int(found[1]), int(found[2] or 0) * 86400 + _clock_seconds(found[3]))


def _trainer_summary(line: str) -> Step | None:
    found = _MEAN_STEPS.search(line)
    return found and Step(2, float(found[1]))  # it has no number, and the first would count as warm-up


def _any_step(line: str) -> int | None:
    found = _ANY_STEP.search(line)
    return int(found[1]) if found and not _NOT_TRAINING.search(line) else None


def _any_time(line: str) -> Step | None:
    if (number := _any_step(line)) is not None and (time := _ANY_TIME.search(line)):
        return Step(number, float(time[1]) / (1000 if time[2].lower() == "ms" else 1))
    return None


def _any_clock(line: str, *, fractions: bool) -> Step | None:
    found = _TIMESTAMP.search(line)
    if not found or bool(found[1]) != fractions:
        return None
    number, clock = _any_step(line), _timestamp(line)
    return None if number is None or clock is None else Step(number, clock)


class Kind(NamedTuple):
    """One format of a line that reports a step."""

    trainer: str
    markers: tuple[str, ...]  # a line without one of these is not worth a regular expression
    read: Callable[[str], Step | None]
    # A clock gives the time so far; a coarse one and a bar give it in whole seconds.
    unit: Literal["seconds", "tokens/s/chip", "sequences/s", "mean steps/s", "clock", "coarse clock", "bar"]


CLOCK_UNITS = ("clock", "coarse clock", "bar")
HF_TRAINER, UNKNOWN_TRAINER = "Hugging Face Trainer", "unknown trainer"
# The most trusted first. DeepSpeed's own rate comes late: gradient accumulation can put it ten times off.
KINDS = (
    Kind("Megatron", ("elapsed time per iteration",), _megatron, "seconds"),
    Kind("nanotron", ("time_per_iteration_ms",), _nanotron, "seconds"),
    Kind("NeMo", ("train_step_timing",), _nemo, "seconds"),
    Kind("MaxText", ("completed step:",), _maxtext, "seconds"),
    Kind("torchtitan", ("tps:", "wps:"), _torchtitan, "tokens/s/chip"),
    Kind("DeepSpeed", ("iter time (s)",), _deepspeed_pipeline, "seconds"),
    Kind("DeepSpeed", ("skipped=", "CurrSamplesPerSec"), _deepspeed_clock, "clock"),
    Kind(HF_TRAINER, ("s/it", "it/s"), _progress_bar, "bar"),
    Kind("ms-swift", ("train_speed(",), _swift, "coarse clock"),
    Kind("LLaMA-Factory", ("current_steps",), _llama_factory, "coarse clock"),
    Kind(HF_TRAINER, ("train_steps_per_second",), _trainer_summary, "mean steps/s"),
    Kind("DeepSpeed", ("CurrSamplesPerSec",), _deepspeed_rate, "sequences/s"),
    Kind(UNKNOWN_TRAINER, ("oss",), _any_time, "seconds"),  # loss or Loss
    Kind(UNKNOWN_TRAINER, ("oss",), partial(_any_clock, fractions=True), "clock"),
    Kind(UNKNOWN_TRAINER, ("oss",), partial(_any_clock, fractions=False), "coarse clock"),
)

# Marker, pattern, kind of memory, and GiB per printed unit. Only Megatron Bridge's units are decimal.
MEMORY = tuple(
    (marker, re.compile(pattern), kind, scale)
    for marker, pattern, kind, scale in (
        ("memory (MB)", rf"memory \(MB\).{{0,200}}?max allocated:\s*{REAL}", "allocated", 1 / 1024),
        ("memory (MB)", rf"memory \(MB\).{{0,200}}?max reserved:\s*{REAL}", "reserved", 1 / 1024),
        ("-gigabytes", rf"mem-max-allocated-gigabytes:\s*{REAL}", "allocated", 1e9 / GIB),
        ("-gigabytes", rf"mem-max-reserved-gigabytes:\s*{REAL}", "reserved", 1e9 / GIB),
        ("MaxMemAllocated", rf"MaxMemAllocated={REAL}GB", "allocated", 1.0),
        ("GiB(", rf"loss:.{{0,100}}?memory:\s*{REAL}GiB\(", "reserved", 1.0),
        ("Peak reserved", rf"Peak allocated:? {REAL}MiB", "allocated", 1 / 1024),  # nanotron
        ("Peak reserved", rf"Peak reserved:? {REAL}MiB", "reserved", 1 / 1024),
        ("(GiB)", rf"\bmemory\(GiB\){_IS}{REAL}", "reserved", 1.0),  # ms-swift
        ("(GiB)", rf"memory/max_allocated ?\(GiB\){_IS}{REAL}", "allocated", 1.0),  # Axolotl
        ("(GiB)", rf"memory/device_reserved ?\(GiB\){_IS}{REAL}", "reserved", 1.0),
        ("vram_", rf"vram_allocated{_IS}{REAL}", "allocated", 1.0),  # LLaMA-Factory
        ("vram_", rf"vram_reserved{_IS}{REAL}", "reserved", 1.0),
    )
)
