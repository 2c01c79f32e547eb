"""A search whose batch may lie anywhere in a range."""

from dataclasses import replace
from math import inf

from meshplan.formatting import count
from meshplan.laws.hyperparameters import hyperparameters
from meshplan.search.nearby import promising_counts
from meshplan.search.rank import search
from meshplan.search.request import Plan, PlanRequest, Ranking
from meshplan.search.winner import quicker_than
from meshplan.spec.profile import Profile

_MOST_BATCHES = 6
_TOKENS_PER_PARAMETER = 20  # the assumed length of a run, where the user gives none


def _critical_batch_note(plan: Plan, tokens: float | None) -> list[str]:
    model, batch = plan.job.model, plan.job.workload.tokens
    tokens = tokens or _TOKENS_PER_PARAMETER * model.active_params
    critical = hyperparameters(model.active_params, tokens).critical_batch_tokens
    if batch <= critical:
        return []
    return [
        f"A batch of {count(batch)} tokens is past the critical batch, about {count(critical)} "
        f"for a run of {count(tokens)} "
        "(Kaplan et al. 2020). Each token then teaches less, so more tokens a second need not be "
        "a shorter run."
    ]


def search_batches(
    request: PlanRequest, least: int, profile: Profile | None = None, tokens: float | None = None
) -> tuple[PlanRequest, Ranking]:
    """Rank the batches from `least` up to the request's own, by tokens a second.

    Gives the request with the winning batch, and the ranking.
    """
    most, chips = request.workload.global_batch, request.cluster.chips
    # Favour batches that divide over the chips with up to three factors of two to spare, which allow larger
    # microbatches and fuller pipelines.
    batches = promising_counts(least, most, chips << 3)[:_MOST_BATCHES]
    requests = [request.changed("workload", global_batch=batch) for batch in batches]
    winners = [(plan, each) for each in requests if (plan := quicker_than(each, profile, inf))]
    best = max(winners, key=lambda pair: pair[0].estimate.tokens_per_s, default=(None, requests[0]))[1]
    ranking = search(best, profile)
    if not ranking.plans:
        return best, ranking
    others = [plan for plan, each in winners if each is not best]
    plans = sorted([*ranking.plans, *others], key=lambda plan: -plan.estimate.tokens_per_s)[: request.top]
    nearby = tuple(plan for plan in ranking.nearby if least <= plan.job.workload.global_batch <= most)
    notes = (*ranking.notes, *_critical_batch_note(plans[0], tokens))
    return best, replace(ranking, plans=tuple(plans), nearby=nearby, notes=notes)
