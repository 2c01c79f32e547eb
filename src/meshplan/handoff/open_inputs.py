"""Ask in one message for everything that a launch leaves open, so that the user's next try works."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from meshplan.catalog.models import model_named
from meshplan.errors import InputError
from meshplan.launch_files.config_format import Given
from meshplan.launch_files.options import OPEN_INPUTS

_MOST_QUESTIONS = 12
_VARIABLE = "variables."
# Made-up answers that let a reader go on to its next question. No estimate is made with them.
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
    """The flag that the error asks for, such as "--chips" or "--set N=". None for any other error."""
    if error.field and error.field.startswith(_VARIABLE):
        return f"--set {error.field.removeprefix(_VARIABLE)}="
    return next((flag for flag in OPEN_INPUTS if f"Pass {flag}" in str(error)), None)


def _answers(given: Given, question: str) -> Iterator[Given]:
    """`given` with each made-up answer to the question."""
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
    """Turn the first error into one that lists every missing input.

    A reader stops at its first question, so each is given a made-up answer and the file is read again.
    `unknown` names the variables that the script's commands depend on. A question about any other variable
    was caused by a made-up answer, and is dropped.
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
    # A script that needs one of its arguments $1, $2, ... usually needs them all.
    needed = dict.fromkeys([*arguments, *asked] if asked.keys() & set(arguments) else asked)
    if len(needed) < 2:
        return first
    flags = " ".join(f"{each}VALUE" if each.endswith("=") else f"{each} {_metavar(each)}" for each in needed)
    causes = " ".join(f"({place}) {each}" for place, each in enumerate(asked.values(), 1))
    field = first.field or OPEN_INPUTS.get(next(iter(asked)))
    return InputError(f"{len(needed)} inputs are missing. Add {flags}. {causes}", field=field)


def _metavar(flag: str) -> str:
    return "NAME" if flag in ("--hardware", "--model") else "N"
