"""What the page's bar offers, and the files that are pasted or dropped on it."""


from fastapi import APIRouter
from fastapi.responses import Response

from meshplan.catalog.hardware import hardware_names
from meshplan.web.replies import reply

router = APIRouter()


@router.get("/choices")
def choices() -> Response:
    from meshplan.catalog.models import model_names

    return reply({"models": model_names(), "hardware": hardware_names()})
