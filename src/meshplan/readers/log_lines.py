"""What one line of a trainer's log says."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

_REAL = r"(\d{1,12}(?:\.\d*)?(?:[eE][-+]?\d{1,2})?)"
_WHOLE = r"(\d{1,12})\b"


class Step(NamedTuple):
    """`value` is in the unit of the line's kind. `batch` is in sequences."""

    number: int
    value: float
    batch: int | None = None
    tokens_per_device: float | None = None


_MEGATRON = re.compile(rf"elapsed time per iteration \((m?s)\):\s*{_REAL}\s*[|/]")
_ITERATION = re.compile(r"iteration\s+(\d{1,12})\s*/")
_BATCH = re.compile(rf"global[ _]batch[ _]size[:=]\s*{_WHOLE}")
_NEMO = re.compile(rf"train_step_timing(?: in s)?[:=]\s*{_REAL}")
_GLOBAL_STEP = re.compile(rf"global_step[:=]\s*{_REAL}")
_MAXTEXT = re.compile(rf"completed step:\s*{_WHOLE},\s*seconds:\s*{_REAL},")
_PER_DEVICE = re.compile(rf"Tokens/s/device:\s*{_REAL},")
_TITAN = re.compile(rf"step:\s*{_WHOLE}\s+loss:.{{0,200}}?[tw]ps:\s*(\d[\d,]{{0,15}}(?:\.\d+)?)\s")
_PIPELINE = re.compile(rf"steps:\s*{_WHOLE}\s+loss:.{{0,40}}?iter time \(s\):\s*{_REAL}\s")
_STAMP = re.compile(r"\[(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)[,.](\d{3})\].{0,200}?(?:global_| )step=(\d{1,12}),")
_RATE = re.compile(rf"CurrSamplesPerSec={_REAL},")


def _batch(line: str) -> int | None:
    found = _BATCH.search(line)
    return int(found[1]) if found else None


def _megatron(line: str) -> Step | None:
    if (time := _MEGATRON.search(line)) and (number := _ITERATION.search(line)):
        return Step(int(number[1]), float(time[2]) / (1000 if time[1] == "ms" else 1), _batch(line))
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
    if not (found := _STAMP.search(line)):
        return None
    try:
        since = datetime.fromisoformat(found[1]) - datetime.min
    except ValueError:
        return None
    return Step(int(found[3]), since.total_seconds() + int(found[2]) / 1000)


def _deepspeed_rate(line: str) -> Step | None:
    if (rate := _RATE.search(line)) and (number := _GLOBAL_STEP.search(line)):
        return Step(int(float(number[1])), float(rate[1]))
    return None


class Kind(NamedTuple):
    trainer: str
    markers: tuple[str, ...]
    read: Callable[[str], Step | None]
    unit: str = "seconds"  # or tokens/s/chip, sequences/s, clock


# The most trusted first. DeepSpeed's own rate comes last: gradient accumulation can put it ten times off.
KINDS = (
    Kind("Megatron", ("elapsed time per iteration",), _megatron),
    Kind("NeMo", ("train_step_timing",), _nemo),
    Kind("MaxText", ("completed step:",), _maxtext),
    Kind("torchtitan", ("tps:", "wps:"), _torchtitan, "tokens/s/chip"),
    Kind("DeepSpeed", ("iter time (s)",), _deepspeed_pipeline),
    Kind("DeepSpeed", ("skipped=", "CurrSamplesPerSec"), _deepspeed_clock, "clock"),
    Kind("DeepSpeed", ("CurrSamplesPerSec",), _deepspeed_rate, "sequences/s"),
)

# Marker, pattern, kind of memory, and GiB per printed unit. These trainers' MB and GB are binary.
MEMORY = (
    (
        "memory (MB)",
        re.compile(rf"memory \(MB\).{{0,200}}?max allocated:\s*{_REAL}"),
        "allocated",
        1 / 1024,
    ),
    ("memory (MB)", re.compile(rf"memory \(MB\).{{0,200}}?max reserved:\s*{_REAL}"), "reserved", 1 / 1024),
    ("MaxMemAllocated", re.compile(rf"MaxMemAllocated={_REAL}GB"), "allocated", 1.0),
    ("GiB(", re.compile(rf"loss:.{{0,100}}?memory:\s*{_REAL}GiB\("), "reserved", 1.0),
)

_ARGUMENTS = {
    "seq_length": "workload.seq_len",
    "world_size": "cluster.chips",
    "tensor_model_parallel_size": "layout.tp",
    "pipeline_model_parallel_size": "layout.pp",
    "context_parallel_size": "layout.cp",
    "micro_batch_size": "layout.micro_batch",
}
_NOT_DEEPSPEED = r"^(?!.*\[config\.py).*"  # its own world_size is the data-parallel size
# Marker, pattern, and the key of the job that the log states.
SETTINGS = (
    *(
        (f"_{name.rpartition('_')[2]} ..", re.compile(rf"{_NOT_DEEPSPEED} {name} \.{{3,}} {_WHOLE}"), key)
        for name, key in _ARGUMENTS.items()
    ),
    ("actual seqlen", re.compile(rf"actual seqlen:\s*{_WHOLE}\s*\|"), "workload.seq_len"),
    ("local batch size", re.compile(rf"global batch size {_WHOLE},"), "workload.global_batch"),
    ("local batch size", re.compile(rf"sequence length {_WHOLE},"), "workload.seq_len"),
    ("_size ..", re.compile(rf" train_batch_size \.{{3,}} {_WHOLE}"), "workload.global_batch"),
)
