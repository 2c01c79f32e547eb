"""What the page offers to choose from, and the files that are pasted or dropped on it."""

from pathlib import PurePath
from typing import Annotated, Any, get_args

from fastapi import APIRouter
from fastapi.responses import Response
from pydantic import Base64Bytes, Field

from meshplan.catalog.hardware import hardware_names
from meshplan.catalog.laws import law_names
from meshplan.catalog.models import model_names
from meshplan.readers.documents import parse_document
from meshplan.readers.hardware import hardware_from
from meshplan.readers.models import model_from_config
from meshplan.readers.profiles import parse_profile
from meshplan.readers.text import decode, naming
from meshplan.spec.job import Precision, Recompute, Schedule
from meshplan.spec.law import Law
from meshplan.trainers.registry import EXPORT_TARGETS, TRAINERS
from meshplan.web.replies import reply
from meshplan.web.scene import Body

router = APIRouter()


@router.get("/choices")
def choices() -> Response:
    named = {"models": model_names(), "hardware": hardware_names(), "laws": law_names()}
    kinds = {"precisions": Precision, "recomputes": Recompute, "schedules": Schedule}
    trainers = {"trainers": list(TRAINERS), "exports": list(EXPORT_TARGETS)}
    return reply(named | trainers | {name: get_args(kind) for name, kind in kinds.items()})


class Upload(Body):
    """A file's own bytes. Its name is only for messages and for telling its format."""

    name: Annotated[str, Field(max_length=255)]
    data: Base64Bytes


def _state_from(text: str, name: str) -> dict[str, Any]:
    document, stem = parse_document(text, name), PurePath(name).stem
    keys = set(document) if isinstance(document, dict) else set()
    if "hardware" in keys and keys & {"figures", "links", "runs"}:
        profile = parse_profile(text, name)
        chip = {"hardware": profile.hardware} if profile.hardware in hardware_names() else {}
        return {"profile": profile, **chip}
    with naming(name):
        if keys & {"base", "hbm_bytes"}:
            return {
                "hardware": hardware_from(document, name=stem).model_dump(
                    exclude_none=True, exclude={"sources"}
                )
            }
        if {"alpha", "beta"} <= keys:
            return {"budget.law": Law.parse(document).to_file(), "view": "budget"}
        unnamed = stem in ("config", "pasted text") and "model_type" in keys
        return {"model": model_from_config(document, str(document["model_type"]) if unnamed else stem)}


@router.post("/open")
def open_file(upload: Upload) -> Response:
    """The keys of the state that a config.json, a profile, a chip or a law sets."""
    return reply(_state_from(decode(upload.data, upload.name), upload.name))
