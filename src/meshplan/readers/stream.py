"""The lines that matter in a log of any size, read in constant memory."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

from meshplan.errors import InputError
from meshplan.readers.text import MIB, encoding_of, name_of, opened

REACH = 2000  # characters kept on each side of a marker, however long its line is

_ARCHIVES = (b"PK\x03\x04", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
# Terminal colours, also as JSON logs, syslog and `cat -v` spell them.
_COLOUR = re.compile(r"(?:\x1b|\\u001b|#033|\^\[)\[[0-9;?]{0,30}[A-Za-z]")


def marked_lines(path: Path, markers: Sequence[str]) -> Iterator[str]:
    """The lines that hold any of the markers, in order and without colours."""
    for block in _blocks(path):
        spans: dict[int, int] = {}
        for marker in markers:
            at = block.find(marker)
            while at >= 0:
                floor, ceiling = max(at - REACH, 0), at + REACH
                start, end = block.rfind("\n", floor, at) + 1 or floor, block.find("\n", at, ceiling)
                spans[start] = end = ceiling if end < 0 else end
                at = block.find(marker, end)
        for start in sorted(spans):
            line = block[start : spans[start]]
            yield _COLOUR.sub("", line) if "[" in line else line


def _blocks(path: Path) -> Iterator[str]:
    """Text in blocks that end with a line, unless that line is very long."""
    name = name_of(path)
    with opened(path) as raw:
        is_gzip = cast(io.BufferedReader, raw).peek(2).startswith(b"\x1f\x8b")
        file = gzip.GzipFile(fileobj=raw) if is_gzip else raw
        try:
            data = file.read(MIB)
            if data.startswith(_ARCHIVES):
                raise InputError(f"{name} is an archive. Unpack it; only gzip is read as it is.")
            decoder = codecs.getincrementaldecoder(encoding_of(data))(errors="replace")
            text = decoder.decode(data)
            # A few NULs are no reason to refuse: network file systems leave them in logs.
            if text.count("\0") > len(text) / 2:
                raise InputError(f"{name} is not a text file. Give the program's printed output.")
            while data:
                text = text.replace("\r", "\n").replace("\xa0", " ")
                cut = text.rfind("\n") + 1
                cut = cut if len(text) - cut < MIB else len(text)
                yield text[:cut]
                data = file.read(MIB)
                text = text[cut:] + decoder.decode(data)
            yield text
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise InputError(f"{name} is a damaged or unfinished gzip file. Copy it again.") from None
