"""The law that suits a request, and its loss surface under the request's limits."""

from math import inf

from meshplan.budget.request import BudgetRequest
from meshplan.budget.result import Limits
from meshplan.catalog.laws import DEFAULT_LAW, MOE_LAW, REPEATED_DATA_LAW, law_named
from meshplan.errors import InputError, Key
from meshplan.laws.surface import Surface
from meshplan.spec.law import Law


def choose_law(request: BudgetRequest) -> tuple[Law, list[str]]:
    """The law, and notes on how it was stretched to cover the request."""
    default = MOE_LAW if request.moe else REPEATED_DATA_LAW if request.unique_tokens else DEFAULT_LAW
    law, notes = default if request.law is None else request.law, []
    if isinstance(law, str):
        law = law_named(law, expansion=request.expansion)
        if request.moe and law.name != MOE_LAW:
            raise InputError(
                f"The law {law.name} is for dense models. For a mixture of experts, leave out ",
                Key("law"),
                ".",
            )
        if request.moe and request.top_k > 1:
            notes.append(
                f"The law was fitted with one active expert, so {request.top_k} of {request.experts} count "
                f"as 1 of {request.expansion:.3g}. Any gain from finer experts is left out."
            )
    elif request.moe:
        notes.append("Your law's N is taken as active parameters: it must come from runs with these experts.")
    if law.rule and (request.inference_tokens or request.unique_tokens):
        raise InputError(
            f"The law {law.name} is a fixed rule, so it cannot weigh inference or repeated data. "
            "Choose another law."
        )
    if request.unique_tokens and not law.repetition:
        lender = law_named(REPEATED_DATA_LAW)
        law = law.model_copy(update={"repetition": lender.repetition})
        notes.append(
            "This law has no term for repeated data, so it borrows Muennighoff et al.'s decay rates."
        )
    return law, notes


def surface_under(law: Law, limits: Limits) -> Surface:
    return Surface.of(
        law,
        inference_tokens=limits.inference_tokens or 0,
        unique_tokens=limits.unique_tokens or inf,
        max_params=limits.max_active_params or inf,
    )
