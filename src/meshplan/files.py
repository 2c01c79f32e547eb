"""Writing files without losing any."""

import os
from collections.abc import Iterable
from pathlib import Path

from meshplan.errors import InputError


def check_writable(paths: Iterable[Path], *, force: bool) -> None:
    """Refuse before the work starts, so that none of it is wasted."""
    for path in paths:
        if os.path.isdir(path):
            raise InputError(f"{path} is a folder. Give a file name.")
        if os.path.lexists(path) and not force:
            raise InputError(f"{path} already exists. Choose another name, or pass --force to replace it.")


def write_text(path: Path, text: str, *, force: bool, executable: bool = False) -> None:
    """Write the whole file or leave the old one as it was."""
    check_writable([path], force=force)
    draft = path.with_name(f".meshplan-{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, encoding="utf-8", newline="\n")
            if executable:
                draft.chmod(draft.stat().st_mode | 0o111)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
