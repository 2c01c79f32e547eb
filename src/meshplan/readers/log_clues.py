"""Lines of a log that name a cause of slowness, or that clear one."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median
from typing import Self

from meshplan.readers.log_lines import REAL

_KEPT = 10_000  # sightings of each clue

# The clue's name, a marker that is quick to find, and the pattern that the line must then match.
_CLUES = tuple(
    (name, marker, re.compile(pattern))
    for name, marker, pattern in (
        ("sockets", "Using network", r"Using network Socket"),
        ("sockets", "NET/", r"via NET/Socket"),
        ("no rdma device", "NET/", r"NET/IB ?: No device found|NET/Socket(?: ?: Using)?"),
        ("rdma", "Using network", r"Using network (?!Socket)\w"),
        ("rdma", "NET/", r"via NET/(?!Socket)\w"),
        ("no gpudirect", "Direct RDMA", r"GPU Direct RDMA Disabled"),
        ("gpudirect", "Direct RDMA", r"GPU Direct RDMA Enabled for GPU"),
        ("gpudirect", "NET/", r"/GDRDMA"),
        ("retries", "retries", r"\b[1-9]\d{0,9} \w{1,10} memory allocation retries"),
        ("retries", "retries", r"(?:num_alloc_|cudaMalloc |[Mm]alloc )retries['\"]?\s*[:=]\s*[1-9]\d{0,9}"),
        ("retries", "cache flushes", r"\b[1-9]\d{0,9} pytorch allocator cache flushes"),
        ("retries", "with OOM", r"memory allocation failed with OOM"),
        ("attention", "ttention", r"Flash attention kernel not used|not compiled with flash attention"),
        ("attention", "ttention", r"(?:Selected backend = |Running with )UnfusedDotProductAttention"),
        ("attention", "ttention", r"Using vanilla attention|flex_attention called without torch\.compile"),
        ("attention", "ttention", r"(?:[Ff]alling back to|\buse) (?:the )?(?:eager|manual|math) attention"),
        ("attention", "fast path", r"The fast path is not available"),
        ("recompile limit", "hit config.", r"hit config\.\w{0,20}(?:recompile|cache_size)_limit"),
        ("recompiled", "Recompiling", r"Recompiling function"),
        ("timeout", "Watchdog", r"Watchdog caught collective operation timeout"),
        ("sigkill", "-9", r"exitcode ?: -9\b|return code = -9\b"),
        ("sigkill", "SIGKILL", r"Signal 9 \(SIGKILL\)|died with <Signals.SIGKILL"),
        ("checkpoint", "aving ", r"[Ss]aving (?:the |a |model )?checkpoint"),
        ("checkpoint", "checkpoint save", r"checkpoint save"),
        ("evaluation", "eval_loss", r"eval_loss"),
        ("evaluation", "validation loss", r"validation loss at"),
    )
)
_MFU_MARKERS = ("mfu", "MFU")
_MFU = re.compile(rf"\bmfu(\(%\))?['\"]?\s*[:= ]\s*['\"]?{REAL}\s?(%)?", re.IGNORECASE)
CLUE_MARKERS = tuple(dict.fromkeys([marker for _, marker, _ in _CLUES] + list(_MFU_MARKERS)))


@dataclass
class Clues:
    """By the clue's name: the words that first matched, and the steps after which it was seen."""

    quotes: dict[str, str] = field(default_factory=dict)  # only the matched words: a line may hold secrets
    steps: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    _mfus: list[float] = field(default_factory=list)

    @classmethod
    def joined(cls, each_log: Iterable[Self]) -> Self:
        whole = cls()
        for clues in each_log:
            whole.quotes = clues.quotes | whole.quotes
            whole._mfus += clues._mfus
            for name, steps in clues.steps.items():
                whole.steps[name] = sorted({*whole.steps[name], *steps})
        return whole

    @property
    def names_a_cause(self) -> bool:
        return bool(self.quotes.keys() - {"rdma", "gpudirect", "checkpoint", "evaluation"})

    def read(self, line: str, step: int) -> None:
        for name, marker, pattern in _CLUES:
            if marker in line and (found := pattern.search(line)):
                self.quotes.setdefault(name, found[0])
                steps = self.steps[name]
                if len(steps) < _KEPT and steps[-1:] != [step]:
                    steps.append(step)
        if ("mfu" in line or "MFU" in line) and len(self._mfus) < 10 * _KEPT and (found := _MFU.search(line)):
            value = float(found[2])
            self._mfus.append(value / 100 if found[1] or found[3] or value > 1.5 else value)

    @property
    def mfu(self) -> float | None:
        """The median of those that the trainer printed."""
        return median(self._mfus) or None if self._mfus else None
