"""Asking for all that a launch leaves open at once, so that the next try works."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from meshplan.catalog.models import model_named
from meshplan.errors import InputError
from meshplan.launch_files.config_format import Given
from meshplan.launch_files.options import OPEN_INPUTS

_MOST_QUESTIONS = 12
_VARIABLE = "variables."
# Values that let the reading go on to its next question. They are never priced.
_STAND_INS: dict[str, tuple[Any, ...]] = {
    "--hardware": ("h100", "tpu-v5p"),
    "--chips": (8, 1024, 15360),
    "--model": ("llama-3-8b", "mixtral-8x7b"),
    "--vocab": (32000,),
    "--seq-len": (4096,),
    "--micro-batch": (1,),
    "--batch": (15360,),
}


def _question(error: InputError) -> str | None:
    """The flag that would settle it, if the fault is an input that was left open."""
    if error.field and error.field.startswith(_VARIABLE):
        return f"--set {error.field.removeprefix(_VARIABLE)}="
    return next((flag for flag in OPEN_INPUTS if f"Pass {flag}" in str(error)), None)


def _answers(given: Given, question: str) -> Iterator[Given]:
    if question not in _STAND_INS:
        name = question.removeprefix("--set ").removesuffix("=")
        yield from (replace(given, variables={**given.variables, name: value}) for value in ("1", "128"))
    key = question.removeprefix("--").replace("-", "_")
    for value in _STAND_INS.get(question, ()):
        if key in ("hardware", "chips"):
            yield replace(given, cluster={**given.cluster, key: value})
        else:
            stand_in: dict[str, Any] = {key: model_named(value) if key == "model" else value}
            yield replace(given, **stand_in)


def with_all_questions(
    first: InputError, given: Given, read: Callable[[Given], object], unknown: list[str]
) -> InputError:
    """A reader stops at its first question. Answer each with a stand-in, to hear the next.

    `unknown` names the variables that its commands depend on. Any other is only an echo of a stand-in.
    """
    asked: dict[str, InputError] = {}
    error: InputError | None = first
    while error and (question := _question(error)) and question not in asked and len(asked) < _MOST_QUESTIONS:
        asked[question], error = error, None
        for answered in _answers(given, question):
            try:
                read(answered)
                break
            except InputError as following:
                if _question(following) not in (None, *asked):
                    given, error = answered, following
                    break
    real = {*OPEN_INPUTS, _question(first), *(f"--set {name}=" for name in unknown)}
    asked = {question: error for question, error in asked.items() if question in real}
    arguments = [f"--set {name}=" for name in sorted(unknown) if name.isdigit()]
    needed = dict.fromkeys([*arguments * any(each in asked for each in arguments), *asked])
    if len(needed) < 2:
        return first
    flags = " ".join(f"{each}VALUE" if each.endswith("=") else f"{each} {_metavar(each)}" for each in needed)
    causes = " ".join(f"({place}) {each}" for place, each in enumerate(asked.values(), 1))
    field = first.field or OPEN_INPUTS.get(next(iter(asked)))
    return InputError(f"{len(needed)} inputs are missing. Add {flags}. {causes}", field=field)


def _metavar(flag: str) -> str:
    return "NAME" if flag in ("--hardware", "--model") else "N"
