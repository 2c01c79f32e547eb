"""Users' text files, in whatever encoding they were saved."""

import codecs
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from meshplan.errors import InputError, shown

MIB = 2**20
DOCUMENT_SUFFIXES = (".json", ".yaml", ".yml", ".toml")
SCRIPT_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")


def name_of(path: Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """A file to read, or standard input for `-`."""
    if "\0" in str(path):
        raise InputError(f"{shown(str(path))} is not a file name. Check the path.")
    try:
        if str(path) == "-":
            yield sys.stdin.buffer
        else:
            with path.open("rb") as file:
                yield file
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise InputError(
            f"Cannot read {name_of(path)[:300]}: {error.strerror}. Give a readable file."
        ) from None


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Say in which file, or where in it, the input is wrong."""
    try:
        yield
    except InputError as error:
        raise error.within(where) from None


def read_bytes(path: Path, *, limit: int) -> bytes:
    with opened(path) as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise InputError(
            f"{name_of(path)} is over the limit of {limit / MIB:g} MiB. Split it, or check the path."
        )
    return data


def encoding_of(start: bytes) -> str:
    """The encoding that a file's first bytes point to."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if start[1:4:2] == b"\0\0":
        return "utf-16-le"
    return "utf-16-be" if start[0:4:2] == b"\0\0" else "utf-8-sig"


def decode(data: bytes, name: str) -> str:
    """UTF-8, UTF-16 or Windows-1252, with any line ending, as text with \\n."""
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(f"{name} is not a text file. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, *, limit: int = 4 * MIB) -> str:
    return decode(read_bytes(path, limit=limit), name_of(path))
