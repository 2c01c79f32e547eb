"""The events of a Chrome trace, one at a time, from JSON that may be huge, cut short or damaged."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from meshplan.errors import InputError
from meshplan.readers.stream import Progress, Source, UnfinishedGzipError, source_name, text_chunks
from meshplan.readers.text import MIB

MAX_EVENT = MIB  # characters
MAX_DAMAGED = 1000

# The rest of a header can hold the environment, secrets included, and is never parsed.
_WANTED = re.compile(r'"(distributedInfo|deviceProperties|traceEvents)"\s*:\s*')
_BARE_ARRAY = re.compile(r'\s*\[(?=\s*\{\s*")')
_BETWEEN = re.compile(r"[\s,]*")
_NEXT_EVENT = re.compile(r"\}\s*,\s*(?=\{)")
_DECODE = json.JSONDecoder(strict=False).raw_decode  # profilers leave control characters in names


class TraceEvents:
    """Iterate once. `header`, `cut` and `damaged` are complete when that is done."""

    def __init__(self, source: Source, progress: Progress | None = None) -> None:
        self.name = source_name(source)
        self.header: dict[str, Any] = {}
        self.cut, self.damaged = False, 0
        self._chunks, self._ended = text_chunks(source, progress), False
        self._text, self._at = "", 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._fill()
        if bare := _BARE_ARRAY.match(self._text):
            self._at = bare.end()
        elif not (self._text.lstrip().startswith("{") and self._read_header()):
            or_cut = ", or is cut off before its events" if self.cut else ""
            raise InputError(
                f"{self.name} is not a profiler trace{or_cut}. "
                "Give the JSON of torch.profiler's export_chrome_trace, gzipped or not."
            )
        yield from self._events()
        self.damaged += self._read_header()  # a second list: two ranks wrote to one file

    def _fill(self) -> None:
        """Hold at least one whole event ahead."""
        pieces = [self._text[self._at :]]
        try:
            while not self._ended and sum(map(len, pieces)) < 2 * MAX_EVENT:
                pieces.append(next(self._chunks))
        except StopIteration:
            self._ended = True
        except UnfinishedGzipError:
            self._ended = self.cut = True
        self._text, self._at = "".join(pieces), 0

    def _safe_end(self) -> int:
        return len(self._text) - (0 if self._ended else MAX_EVENT)

    def _read_header(self) -> bool:
        """Whether a list of events follows."""
        while True:
            while (key := _WANTED.search(self._text, self._at)) and key.start() < self._safe_end():
                self._at = key.end()
                if key[1] != "traceEvents":
                    with suppress(ValueError, RecursionError):
                        self.header.setdefault(key[1], _DECODE(self._text, self._at)[0])
                elif self._text.startswith("[", self._at):
                    self._at += 1
                    return True
            if self._ended:
                return False
            self._at = max(self._at, self._safe_end())
            self._fill()

    def _many(self) -> list[dict[str, Any]]:
        """All the buffered events in one decoding, which is quicker. Empty if that fails, as on damage."""
        last = _NEXT_EVENT.search(self._text, max(self._safe_end() - 4096, self._at))
        if last:
            listed = f"[{self._text[self._at : last.start() + 1].lstrip(', ')}]"
            with suppress(ValueError, RecursionError):
                events, end = _DECODE(listed)
                if end == len(listed):
                    self._at = last.end()
                    return [event for event in events if type(event) is dict]
        return []

    def _events(self) -> Iterator[dict[str, Any]]:
        skip = _BETWEEN.match
        while True:
            yield from self._many()
            text, at, end = self._text, self._at, self._safe_end()
            while (at := skip(text, at).end()) < end:  # type: ignore[union-attr]
                if text[at] == "]":
                    self._at = at
                    return
                try:
                    event, at = _DECODE(text, at)
                except (ValueError, RecursionError):
                    at = self._past_damage(at)
                    continue
                if type(event) is dict:
                    yield event
            self._at = at
            if self._ended:
                self.cut = True
                return
            self._fill()

    def _past_damage(self, at: int) -> int:
        following = _NEXT_EVENT.search(self._text, at)
        self.damaged += bool(following) or not self._ended
        if self.damaged > MAX_DAMAGED:
            raise InputError(
                f"{self.name} has over {MAX_DAMAGED:,} damaged events. "
                "Profile again, with a file name of its own for each rank."
            )
        return following.end() if following else len(self._text)
