"""The out-of-memory messages of PyTorch, XLA and the host."""

import re
from dataclasses import dataclass
from typing import Literal

from meshplan.readers.stream import without_colours

_LONGEST = 4000  # characters of a message: pasted ones are wrapped, and some come in many lines
OOM_MARKERS = (
    "ALLOC_FAILED",
    "out of memory",
    "Out of memory",
    "Allocation on device",
    "RESOURCE_EXHAUSTED",
    "Attempting to ",
    "DefaultCPUAllocator",
    "Killed",
    "oom-kill",
    "oom_kill",
)
_START = re.compile(
    r"(?P<pytorch>(?:CUDA|HIP|XPU)(?: error:)? out of memory|Allocation on device"
    r"|(?:Cuda|HIP) failure (?:\d+ )?'out of memory'|Error \[(?:CUDA|HIP)\]: out of memory"  # NCCL, Triton
    r"|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED)"
    r"|(?P<xla>(?:Ran out of memory in|out of memory in) memory space|Out of memory while trying"
    r"|Attempting to (?:allocate|reserve) \d|RESOURCE_EXHAUSTED[^\n]{0,300}?(?i:hbm|vmem|memory))"
    r"|(?P<host>DefaultCPUAllocator: (?:can't allocate|not enough) memory|Killed process \d"
    r"|killed by signal: Killed|(?<![\w-])oom[-_]kill(?:er)?(?::| event)|invoked oom-killer)"
)
_SIZE = r"(\d{1,20}(?:\.\d{1,9})?) ?(bytes|[KMGT]i?B|kB|[BKMGT])\b"
_LINE_BREAK = re.compile(r"\s*\n\s*(?:\[\w{1,20}\]:\s*)*")  # with torchrun's tag on the next line
_FIGURES = {
    "requested": r"[Tt]ried to allocate {0}|(?:trying|Attempting) to (?:allocate|reserve) {0}"
    r"|Requested ?: {0}",
    "capacity": r"total capaci?ty of {0}|{0} total capacity|Device limit ?: {0}|Used \S+ of {0}"
    r"|exceeds? (?:the )?available HBM \({0}",
    "free": r"{0} (?:is )?free|Free \(according to \w+\) ?: {0}",
    "allocated": r"{0} (?:already allocated|is allocated by PyTorch)|Currently allocated ?: {0}",
    "cached": r"{0} (?:is reserved by PyTorch but unallocated|cached)",
    "reserved": r"{0} reserved in total",
    "own_process": r"this process has {0}",
    "allowed": r"{0} allowed",
    "needed": r"Used {0} of|HLO temporaries \({0}",
    "resident": r"anon-rss:{0}",
    "largest_buffer": r"1\. Size: {0}",
}


@dataclass(frozen=True)
class OutOfMemory:
    """Bytes at the moment of failure. A figure is None where the message does not give it."""

    where: Literal["pytorch", "xla", "vmem", "host"]
    requested: float | None = None
    capacity: float | None = None
    free: float | None = None
    allocated: float | None = None  # live tensors
    cached: float | None = None  # held by PyTorch's allocator and not in use
    own_process: float | None = None
    processes: tuple[float, ...] = ()  # those listed by number, which in a container include our own
    allowed: float | None = None  # a cap on the process
    needed: float | None = None  # by the whole program, as XLA's compiler counts it
    resident: float | None = None  # of a process that the kernel killed
    largest_buffer: float | None = None
    absurd: bool = False  # a request for over an exabyte

    @property
    def detail(self) -> int:
        return sum(isinstance(value, float) for value in vars(self).values())


def _bytes(number: str, unit: str) -> float:
    """Every one of these programs counts in powers of 1,024, whatever it calls them."""
    return float(number) * 1024.0 ** "BKMGT".index(unit[0].upper())


def _figure(pattern: str, text: str) -> float | None:
    found = re.search(pattern.format(_SIZE), text)
    return _bytes(*filter(None, found.groups())) if found else None


def _message(where: str, text: str) -> OutOfMemory:
    figures = {name: _figure(pattern, text) for name, pattern in _FIGURES.items()}
    if (reserved := figures.pop("reserved")) is not None:  # older releases count live tensors in it
        figures["cached"] = max(reserved - (figures["allocated"] or 0), 0.0)
    processes = tuple(_bytes(*size) for size in re.findall(rf"Process \d+ has {_SIZE}", text))
    where = "vmem" if where == "xla" and "space vmem" in text else where
    return OutOfMemory(where, processes=processes, absurd="more than 1EB" in text, **figures)  # type: ignore[arg-type]


def starts_message(line: str) -> bool:
    return bool(_START.search(line))


def messages_in(block: str, limit: int = 16) -> list[OutOfMemory]:
    """The first few messages in a block of a log."""
    if not any(marker in block for marker in OOM_MARKERS):
        return []
    messages: list[OutOfMemory] = []
    for start in _START.finditer(block):
        text = block[start.start() : start.start() + _LONGEST]
        following = _START.search(text, len(start[0]))
        if following and "pytorch" in (start.lastgroup, following.lastgroup):  # another rank's message
            text = text[: following.start()]
        text = " ".join(_LINE_BREAK.sub(" ", without_colours(text).replace("\\n", "\n")).split())
        messages.append(_message(start.lastgroup or "", text))
        if len(messages) == limit:
            break
    return messages
