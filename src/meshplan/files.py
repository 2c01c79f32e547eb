"""Writing files without losing any."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from meshplan.errors import InputError


def _is_stream(path: Path) -> bool:
    """A pipe, a device or an open descriptor. It is written into, and holds nothing to lose."""
    if os.path.abspath(path).startswith(("/dev/fd/", "/dev/std", "/proc/self/fd/")):
        return True
    return os.path.exists(path) and stat.S_IFMT(path.stat().st_mode) in (stat.S_IFIFO, stat.S_IFCHR)


def check_writable(paths: Iterable[Path], *, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse before the work starts, so that none of it is wasted. `inputs` are files that must survive."""
    read, taken = {os.path.realpath(path) for path in inputs}, set[str]()
    for path in paths:
        if str(path) == "-" or "\0" in str(path):
            raise InputError("That is no file name to write to. Give one; --json prints to standard output.")
        if os.path.isdir(path):
            raise InputError(f"{path} is a folder. Give a file name.")
        if _is_stream(path):
            continue
        if (real := os.path.realpath(path)) in read:
            raise InputError(f"{path} is also the input, which would be lost. Choose another name.")
        if real in taken:
            raise InputError(f"{path} is named for two outputs, and one would be lost. Rename one.")
        taken.add(real)
        if os.path.lexists(path) and not force:
            raise InputError(f"{path} already exists. Choose another name, or pass --force to replace it.")
        folder = next(each for each in Path(real).parents if os.path.exists(each))
        if not os.path.isdir(folder):
            raise InputError(f"Cannot write {path}: {folder} is not a folder. Choose another place.")


def write_text(path: Path, text: str, *, force: bool, executable: bool = False) -> None:
    """Write the whole file or leave the old one as it was. A link stays a link, and a mode stays."""
    check_writable([path], force=force)
    data = text.encode(errors="replace")
    try:
        if _is_stream(path):
            with path.open("ab") as stream:
                stream.write(data)
        else:
            _replace(Path(os.path.realpath(path)), data, executable)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def _replace(target: Path, data: bytes, executable: bool) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".meshplan-{os.getpid()}.tmp")
    try:
        draft.touch()
        old = (target if target.exists() else draft).stat()
        if hasattr(os, "chown"):
            with suppress(PermissionError):
                os.chown(draft, old.st_uid, old.st_gid)
        mode = stat.S_IMODE(old.st_mode)
        with draft.open("wb") as file:
            draft.chmod(mode | (mode & 0o444) >> 2 if executable else mode)  # whoever may read it may run it
            file.write(data)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
