"""The Why view's answers. A reference such as `all.dp_math` names a scope of the walk and a formula."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from meshplan.catalog.hardware import chip_of
from meshplan.errors import InputError, shown, suggestion
from meshplan.roofline import sweeps
from meshplan.roofline.analysis import model_notes
from meshplan.roofline.exercises import ANSWERS, Mark, exercise_scopes, mark
from meshplan.roofline.explanation import Explanation, explain, finite
from meshplan.roofline.expression import Scope, Symbol
from meshplan.roofline.formulary import SYMBOLS
from meshplan.roofline.inputs import as_measured, profile_notes
from meshplan.roofline.notation import quantity
from meshplan.roofline.sharding import SHARDINGS
from meshplan.roofline.training import rule_of_thumb
from meshplan.roofline.vocabulary import Words
from meshplan.roofline.walk import SHAPE_KEYS, Edits, Walk, walk
from meshplan.spec.base import Count, Value
from meshplan.web import why_figures
from meshplan.web.labels import for_page
from meshplan.web.problems import blame
from meshplan.web.scene import Scene

Guess = str | float  # a bad one is marked, and spoils nothing else
_SCOPE_FOUND_BY = {"tp_best": "best", "dp_opt": "optimum"}
Chart = Literal["roofline", "batch", "tp", "split"]


class Edited(Edits, Scene):
    def walked(self, edits: Edits) -> Walk:
        with blame("profile"):
            hardware = as_measured(chip_of(self.cluster), self.profile)
        with blame("model"):
            return walk(self.model, hardware, self.chips, self.workload.tokens, edits)


class Question(Edited):
    values: Annotated[tuple[str, ...], Field(max_length=400)] = ()
    formulas: Annotated[tuple[str, ...], Field(max_length=200)] = ()
    charts: tuple[Chart, ...] = ()
    guess_memory: Guess | None = None
    guess_chips: Guess | None = None
    guess_width: Guess | None = None
    guess_experts: Guess | None = None
    guess_bubble: Guess | None = None
    guess_days: Guess | None = None


@dataclass(frozen=True)
class Answer:
    model: str
    hardware: str
    torus: bool
    words: Words
    notes: tuple[str, ...]
    rule_of_thumb: str
    inputs: dict[str, float]
    most: dict[str, float]
    clamped: dict[str, str]
    values: dict[str, tuple[float | None, str]]
    formulas: dict[str, Explanation]
    charts: dict[str, sweeps.Curves]
    ladder: list[sweeps.Rung]
    shapes: dict[str, dict[str, str]]
    marks: dict[str, Mark]


def _referred(reference: str, scopes: dict[str, Scope]) -> tuple[Symbol, Scope]:
    name, _, key = reference.rpartition(".")
    symbol, scope = SYMBOLS.get(key), scopes.get(name or "split")
    if not symbol or not scope:
        fix = suggestion(name, scopes) if symbol else suggestion(key, SYMBOLS)
        raise InputError(f"Unknown formula {shown(reference)}. {fix}")
    return symbol, scope


def _value(symbol: Symbol, scope: Scope) -> tuple[float | None, str]:
    return finite(scope[symbol]), quantity(scope[symbol], symbol.unit)


def _explained(symbol: Symbol, scope: Scope, words: Words) -> Explanation:
    """The term of an argmin opens at the split that was found."""
    found = explain(symbol, scope, words)
    if not found.symbolic or "argmin" not in found.symbolic.text:
        return found
    terms = tuple(replace(term, key=f"{_SCOPE_FOUND_BY[symbol.key]}.{term.key}") for term in found.terms)
    return replace(found, terms=terms)


def why(question: Question) -> Answer:
    walked = question.walked(question)
    split, asked = walked.scopes["split"], exercise_scopes(walked)
    scopes = walked.scopes | {f"exercise_{name}": scope for name, scope in asked.items()}
    charts = {
        "roofline": lambda: sweeps.network_roofline(walked, question.seq_len),
        "batch": lambda: sweeps.batch_sweep(walked, question.seq_len),
        "tp": lambda: sweeps.tp_sweep(walked),
        "split": lambda: sweeps.split_sweep(walked),
    }
    guesses = {name: getattr(question, f"guess_{name}") for name in ANSWERS}
    reshaped = any(getattr(question, key) is not None for key in SHAPE_KEYS)
    shape_notes = () if reshaped else model_notes(question.model, split)
    return Answer(
        model=question.model.name,
        hardware=walked.hardware.name,
        torus=walked.hardware.fabric == "torus",
        words=walked.words,
        notes=(*shape_notes, *profile_notes(walked.hardware, question.profile)),
        rule_of_thumb=walked.words.fill(rule_of_thumb(split)),
        inputs=walked.inputs,
        most=walked.most,
        clamped={key: for_page(message, "why", key) for key, message in walked.clamped.items()},
        values={each: _value(*_referred(each, scopes)) for each in question.values},
        formulas={each: _explained(*_referred(each, scopes), walked.words) for each in question.formulas},
        charts={name: charts[name]() for name in set(question.charts)},
        ladder=sweeps.tp_ladder(walked),
        shapes={key: why_figures.local_shapes(key, walked) for key in SHARDINGS},
        marks={
            name: mark(guess, asked[name][ANSWERS[name]])
            for name, guess in guesses.items()
            if guess is not None
        },
    )


def gap(question: Edited) -> why_figures.GapFigure:
    """The estimator needs a whole model, so edits of its shape are left out of both sides."""
    edits = question.model_copy(update=dict.fromkeys(SHAPE_KEYS))
    walked = question.walked(edits)
    return why_figures.gap_figure(walked, question.model, question.workload, question.profile)


class Pipeline(Value):
    pp: Annotated[Count, Field(le=1024)]
    microbatches: Count


def pipeline(question: Pipeline) -> dict[str, why_figures.Gantt]:
    return why_figures.gantt_charts(question.pp, question.microbatches)


def schemes() -> dict[str, dict[str, object]]:
    return {key: why_figures.listing(sharding) for key, sharding in SHARDINGS.items()}
