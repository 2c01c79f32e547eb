"""The Budget view's answer. A field that the views do not share is the key `budget.FIELD` of a link."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from meshplan.budget.decide import decide
from meshplan.budget.request import BudgetRequest
from meshplan.budget.result import Budget
from meshplan.budget.shape_search import choose_batch
from meshplan.budget.shapes import model_of, nearest, outlines
from meshplan.charts import budget as pictures
from meshplan.charts.page import Fact, Table
from meshplan.charts.theme import Figure
from meshplan.spec.base import Amount, Count
from meshplan.spec.job import Precision
from meshplan.spec.model import Model
from meshplan.web.labels import for_page
from meshplan.web.scene import Dollars, Machines, Price

_LIMITS = ("law", "inference_tokens", "unique_tokens", "max_params", "moe")
_ON_HARDWARE = ("hardware", "chips", "seq_len", "price", "precision")
_KEYS_OF = {
    "flops": ("flops",),
    "loss": ("target_loss",),
    "days": ("days", *_ON_HARDWARE),
    "money": ("money", *_ON_HARDWARE),
}


class Question(Machines):
    """The view remembers the fields of every kind of budget, and shows those that `by` uses."""

    by: Literal["flops", "days", "money", "loss"] = "flops"
    flops: Amount = 1e23
    days: Amount = 30
    money: Dollars = 1e6
    target_loss: Amount = 2
    price: Price | None = None
    precision: Precision | None = None
    law: str | dict[str, Any] | None = None
    inference_tokens: Amount | None = None
    unique_tokens: Amount | None = None
    max_params: Amount | None = None
    moe: bool = False
    experts: Count | None = None
    top_k: Count | None = None

    def request(self) -> BudgetRequest:
        keys = (*_KEYS_OF[self.by], *_LIMITS, *(("experts", "top_k") if self.moe else ()))
        given = {key: value for key, value in self if key in keys and value is not None}
        if "hardware" in given:
            given["cluster"] = self.cluster_changes
        return BudgetRequest.parse(given)


@dataclass(frozen=True)
class Card:
    title: str
    caption: str
    figure: Figure | None = None
    table: Table | None = None


@dataclass(frozen=True)
class Winner:
    """What the Plan view needs to take over."""

    model: Model
    batch: int
    tokens: int


@dataclass(frozen=True)
class Answer:
    title: str
    subtitle: str
    facts: list[Fact]
    cluster_facts: list[Fact]
    warnings: tuple[str, ...]
    cards: list[Card]
    notes: tuple[str, ...]
    winner: Winner | None  # None if no realistic shape is as small as the limit
    config: dict[str, Any] | None


def _winner(budget: Budget, request: BudgetRequest, scene: Machines) -> Winner | None:
    """Without hardware there is only a size, so the nearest realistic shape stands for it."""
    if plan := budget.cluster_plan:
        return Winner(plan.job.model, plan.job.workload.global_batch, round(budget.tokens))
    shapes = outlines(request, with_embeddings=budget.law.counts != "non-embedding")
    allowed = [shape for shape in shapes if shape.params <= (request.max_params or math.inf)]
    if not allowed:
        return None
    batch = choose_batch(*budget.hyperparameters.batch_tokens, scene.chips, scene.seq_len)
    return Winner(model_of(nearest(budget.active_params, allowed), request), batch, round(budget.tokens))


def _cards(budget: Budget) -> list[Card]:
    figures, cards = pictures.budget_figures(budget), []
    if plan := budget.cluster_plan:
        cards = [
            Card(
                "Shapes on your cluster",
                "Each runs at the speed of its own fastest layout.",
                figures["shapes"],
            ),
            Card("Shapes tried", "A star marks the winner.", table=pictures.candidates_table(plan)),
        ]
    return [
        *cards,
        Card(
            "Best size at each budget",
            "Models below a line were trained for longer than it advises.",
            figures["allocation"],
        ),
        Card("What each law advises", pictures.laws_caption(budget), table=pictures.laws_table(budget)),
        Card(
            "Loss against size", "The valley is flat: a near miss in size costs little.", figures["iso_flop"]
        ),
        Card("Frontier", "The lowest loss that each budget can buy.", figures["frontier"]),
        Card(
            "Smaller, for longer",
            "The extra training that brings a smaller model to the same loss.",
            figures["smaller"],
        ),
        Card(
            "When smaller pays", "A smaller model is cheaper to serve.", table=pictures.smaller_table(budget)
        ),
    ]


def budget(question: Question) -> Answer:
    request = question.request()
    decided = decide(request, question.profile if request.on_hardware else None)
    plan = decided.cluster_plan
    return Answer(
        title=pictures.headline(decided),
        subtitle=f"{decided.law.title}: {decided.law.formula}",
        facts=pictures.facts(decided),
        cluster_facts=pictures.cluster_facts(plan) if plan else [],
        warnings=tuple(for_page(warning, "budget") for warning in decided.warnings),
        cards=_cards(decided),
        notes=tuple(for_page(note, "budget") for note in decided.notes),
        winner=_winner(decided, request, question),
        config=plan.config if plan else None,
    )
