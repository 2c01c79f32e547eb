"""Text of any size, from a file or from memory, read in constant memory."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from meshplan.errors import InputError
from meshplan.readers.text import MIB, encoding_of, name_of, opened

REACH = 2000  # characters kept on each side of a marker, however long its line is

_ARCHIVES = (b"PK\x03\x04", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
# Terminal colours, also as JSON logs, syslog and `cat -v` spell them.
_COLOUR = re.compile(r"(?:\x1b|\\u001b|#033|\^\[)\[[0-9;?]{0,30}[A-Za-z]")


class Text(NamedTuple):
    """What a file holds, for callers that have no file. Bytes may be gzipped."""

    name: str
    content: str | bytes


Source = Path | Text
Progress = Callable[[int], None]  # is told of each further number of bytes read


class UnfinishedGzipError(InputError):
    """Raised once all that could be unpacked has been given."""


def source_name(source: Source) -> str:
    return source.name if isinstance(source, Text) else name_of(source)


def marked_lines(source: Source, markers: Sequence[str]) -> Iterator[str]:
    """The lines that hold any of the markers, in order and without colours."""
    for block in line_blocks(source):
        yield from lines_in(block, markers)


def lines_in(block: str, markers: Sequence[str]) -> Iterator[str]:
    """Searching the whole block for each marker is far quicker than looking at every line."""
    spans: dict[int, int] = {}
    for marker in markers:
        at = block.find(marker)
        while at >= 0:
            floor, ceiling = max(at - REACH, 0), at + REACH
            start, end = block.rfind("\n", floor, at) + 1 or floor, block.find("\n", at, ceiling)
            spans[start] = end = ceiling if end < 0 else end
            at = block.find(marker, end)
    for start in sorted(spans):
        yield without_colours(block[start : spans[start]])


def without_colours(text: str) -> str:
    return _COLOUR.sub("", text) if "[" in text else text


def line_blocks(source: Source) -> Iterator[str]:
    """Text in blocks that end with a line, unless that line is very long."""
    rest = ""
    for chunk in text_chunks(source):
        text = rest + chunk.replace("\r", "\n").replace("\xa0", " ").replace("\t", " ")
        cut = text.rfind("\n") + 1
        cut = cut if len(text) - cut < MIB else len(text)
        yield text[:cut]
        rest = text[cut:]
    yield rest


def text_chunks(source: Source, progress: Progress | None = None) -> Iterator[str]:
    """Decoded text, about a megabyte at a time."""
    name, decoder = source_name(source), None
    for data in _byte_chunks(source, progress):
        if decoder:
            yield decoder.decode(data)
            continue
        if data.startswith(_ARCHIVES):
            raise InputError(f"{name} is an archive. Unpack it; only gzip is read as it is.")
        decoder = codecs.getincrementaldecoder(encoding_of(data))(errors="replace")
        text = decoder.decode(data)
        # A few NULs are no reason to refuse: network file systems leave them in logs.
        if text.count("\0") > len(text) / 2:
            raise InputError(f"{name} is not a text file. Give the program's printed output.")
        yield text


def _opened(source: Source) -> AbstractContextManager[BinaryIO]:
    if not isinstance(source, Text):
        return opened(source)
    content = source.content
    data = content.encode(errors="replace") if isinstance(content, str) else content
    return io.BufferedReader(io.BytesIO(data))


def _byte_chunks(source: Source, progress: Progress | None) -> Iterator[bytes]:
    with _opened(source) as stream:
        raw, told, data = cast(io.BufferedReader, stream), 0, bytearray()
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            # Unlike `read`, `read1` loses nothing of what came before a cut.
            while piece := file.read1(MIB - len(data)):
                data += piece
                if len(data) == MIB:
                    yield bytes(data)
                    data.clear()
                    if progress and raw.seekable():
                        progress(raw.tell() - told)
                        told = raw.tell()
        except (EOFError, zlib.error, gzip.BadGzipFile):
            yield bytes(data)
            raise UnfinishedGzipError(
                f"{source_name(source)} is a damaged or unfinished gzip file. Copy it again."
            ) from None
        yield bytes(data)
