"""Results and refusals as HTTP responses."""

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from meshplan.errors import InputError, NoAnswerError
from meshplan.web.problems import Problem, field_of
from meshplan.web.routes import as_json

EXPLAINED = (RequestValidationError, HTTPException, InputError, NoAnswerError)
NOT_AN_OBJECT = "The body is not a JSON object. Send one, with Content-Type: application/json."


def reply(result: object, status: int = 200) -> Response:
    return Response(as_json(result), status, media_type="application/json")


def refusal(status: int, message: str, field: str | None = None) -> Response:
    return reply(Problem(message, field), status)


async def explain(request: Request, error: Exception) -> Response:
    match error:
        case RequestValidationError():
            return refusal(400, NOT_AN_OBJECT)
        case HTTPException():
            response = refusal(error.status_code, f"{error.detail}.")
            response.headers.update(error.headers or {})
            return response
    return refusal(422 if isinstance(error, NoAnswerError) else 400, str(error), field_of(error))
