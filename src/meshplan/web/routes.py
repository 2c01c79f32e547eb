"""The page's questions and their handlers. The server and the browser's own Python both answer from here."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, get_type_hints

from meshplan.errors import InputError, NoAnswerError, shown
from meshplan.formatting import plain
from meshplan.search.cancelling import cancellable
from meshplan.web.labels import for_page_with_options, state_key, worded
from meshplan.web.problems import Problem, field_of


@dataclass(frozen=True)
class Route:
    """A handler is named, not imported, so that a view loads only the code that it needs."""

    module: str
    function: str  # takes nothing, or one spec that the request's body fills
    searches: bool = False  # slow, so the server runs only a few of these at once
    quotes_files: bool = False  # its messages name a trainer's options, which are not the page's keys


ROUTES = {
    "choices": Route("choices", "choices"),
    "open": Route("inputs", "open_file", quotes_files=True),
    "plan": Route("plan", "plan", searches=True),
    "plan/cloud": Route("plan_details", "every_layout", searches=True),
    "plan/scaling": Route("plan_details", "scaling", searches=True),
    "plan/timeline": Route("plan_details", "timeline", searches=True),
    "plan/export": Route("plan_details", "export"),
    "plan/check": Route("launch", "check", searches=True, quotes_files=True),
    "plan/diagnosis": Route("diagnosis", "diagnosis", searches=True, quotes_files=True),
    "why": Route("why", "why"),
    "why/gap": Route("why", "gap", searches=True),
    "why/pipeline": Route("why", "pipeline"),
    "why/schemes": Route("why", "schemes"),
    "why/tables": Route("why_tables", "tables"),
    "budget": Route("budget", "budget", searches=True),
    "budget/fit": Route("budget_fit", "fit", searches=True),
}


def as_json(result: object) -> str:
    """The same JSON as the command line prints."""
    return json.dumps(plain(result), allow_nan=False, separators=(",", ":"))


def respond(name: str, body: str | bytes, is_cancelled: Callable[[], bool] = lambda: False) -> str:
    """The answer to a question, or a `Problem`, as JSON. Raises `Cancelled` once nobody waits for it."""
    route, view = ROUTES[name], name.partition("/")[0]
    handler = getattr(import_module(f"meshplan.web.{route.module}"), route.function)
    try:
        arguments = _arguments(handler, body)
        with cancellable(is_cancelled):
            result = handler(*arguments)
    except (InputError, NoAnswerError) as error:
        field = field_of(error)
        quotes_options = route.quotes_files and not field
        message = for_page_with_options(str(error)) if quotes_options else worded(error, view)
        result = Problem(message, state_key(field, view))
    return as_json(result)


def _arguments(handler: Callable[..., object], body: str | bytes) -> list[Any]:
    kinds = [kind for name, kind in get_type_hints(handler).items() if name != "return"]
    try:
        return [kind.parse(json.loads(body)) for kind in kinds]
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise InputError(f"The question is not JSON: {shown(body)}.") from None
