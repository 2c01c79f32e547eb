"""How a request is refused: one message, and the field that it is about."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from meshplan.charts.wording import for_page
from meshplan.errors import InputError, NoAnswerError
from meshplan.spec.base import Value
from meshplan.web.replies import reply

_V = TypeVar("_V", bound=Value)


@dataclass(frozen=True)
class Problem:
    error: str
    field: str | None = None  # the key of the request that is at fault, where one is


class FieldError(InputError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


@contextmanager
def blame(field: str) -> Iterator[None]:
    """Bad input found inside the block is marked at this field."""
    try:
        yield
    except FieldError:
        raise
    except InputError as error:
        raise FieldError(field, str(error)) from None


def parse_marked(kind: type[_V], data: object) -> _V:
    """`kind.parse`, with the fault marked at its field."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    steps = [str(step)[:60] for step in first["loc"] if not str(step).startswith("<")]
    with blame(".".join(steps)):
        return kind.parse(data)


def refusal(status: int, message: str, field: str | None = None) -> Response:
    return reply(Problem(message, field), status)


async def explain(request: Request, error: Exception) -> Response:
    response = _explained(request, error)
    # A browser logs every 4xx as an error of the page, which a half-typed number is not.
    if request.url.path.startswith("/page/") and response.status_code in (400, 422):
        response.status_code = 200
    return response


def _explained(request: Request, error: Exception) -> Response:
    match error:
        case RequestValidationError():
            return _invalid(request, error)
        case HTTPException():
            response = refusal(error.status_code, f"{error.detail}.")
            response.headers.update(error.headers or {})
            return response
    message = for_page(str(error)) if request.url.path.startswith("/page/") else str(error)
    field = error.field if isinstance(error, FieldError) else ""
    return refusal(422 if isinstance(error, NoAnswerError) else 400, message, field or None)


EXPLAINED = (RequestValidationError, HTTPException, InputError, NoAnswerError)


def _invalid(request: Request, error: RequestValidationError) -> Response:
    """Word it as the command line would."""
    if error.errors()[0]["type"] == "json_invalid" or not isinstance(error.body, dict):
        return refusal(400, "The body is not a JSON object. Send one, with Content-Type: application/json.")
    try:
        parse_marked(request.scope["route"].body_field.field_info.annotation, error.body)
    except InputError as worded:
        return _explained(request, worded)
    return refusal(400, f"{error.errors()[0]['msg']}.")
