"""From a budget to a model size and a token count, and on hardware to a shape and a layout."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from meshplan.budget import comparisons
from meshplan.budget.law_choice import choose_law, surface_under
from meshplan.budget.purchase import purchase
from meshplan.budget.request import BudgetRequest
from meshplan.budget.result import Budget, ClusterPlan, Limits
from meshplan.budget.shapes import EXPERT_SHARE, inner_params
from meshplan.errors import NoAnswerError
from meshplan.formatting import count
from meshplan.laws.allocation import allocate, interval
from meshplan.laws.checks import WIDE
from meshplan.laws.extrapolation import extrapolation
from meshplan.laws.hyperparameters import CAVEAT, hyperparameters
from meshplan.laws.surface import LEAST_FLOPS, MOST_FLOPS, Surface, inference_flops, training_flops
from meshplan.spec.law import Law
from meshplan.spec.profile import Profile

_MANY_EPOCHS = 16  # about where Muennighoff et al. find that repeats stop helping


@dataclass(frozen=True)
class _Answer:
    size: float  # as the law counts parameters
    params: float
    active_params: float
    inner_params: float  # active, and without embeddings where the shape is known
    tokens: float


def _flops_for(surface: Surface, loss: float) -> float:
    floor = float(surface.best_loss(MOST_FLOPS))
    if loss <= floor:
        raise NoAnswerError(
            f"No budget reaches a loss of {loss:g}: under this law and these limits, even {MOST_FLOPS:g} "
            f"FLOPs give {floor:.4g}. Choose a higher target."
        )
    if loss >= (ceiling := float(surface.best_loss(1e3 * LEAST_FLOPS))):
        raise NoAnswerError(f"Any model reaches a loss of {loss:g}. Choose a target below {ceiling:.3g}.")
    return surface.flops_for(loss)


def decide(request: BudgetRequest, profile: Profile | None = None) -> Budget:
    """What to train: the lowest loss for a budget, or the least budget for a loss."""
    law, notes = choose_law(request)
    total_per_active = 1 + (request.expansion - 1) * EXPERT_SHARE
    cap = request.max_params and request.max_params / total_per_active
    limits = Limits(request.inference_tokens, request.unique_tokens, cap)
    surface, plan = surface_under(law, limits), None
    flops = _flops_for(surface, request.target_loss) if request.target_loss else request.flops or 0

    if request.on_hardware:
        from meshplan.budget.shape_search import best_on_cluster

        bought = purchase(request)
        plan, size = best_on_cluster(request, bought, law, surface, profile)
        model = plan.job.model
        notes += [*bought.notes, *plan.run.assumptions]
        answer = _Answer(size, model.params, model.active_params, inner_params(model), plan.run.tokens)
    else:
        best = allocate(surface, law, flops)
        answer = _Answer(best.params, best.params * total_per_active, best.params, best.params, best.tokens)
        if request.moe:
            notes.append(f"The total takes {EXPERT_SHARE:.0%} of the active parameters to be in experts.")
    return _describe(answer, request, law, limits, plan, notes)


def _describe(
    answer: _Answer,
    request: BudgetRequest,
    law: Law,
    limits: Limits,
    plan: ClusterPlan | None,
    notes: list[str],
) -> Budget:
    surface, size, tokens = surface_under(law, limits), float(answer.size), float(answer.tokens)
    flops, served = training_flops(answer.active_params, tokens), request.inference_tokens
    best = allocate(surface, law, training_flops(size, tokens))
    budget = Budget(
        params=answer.params,
        active_params=answer.active_params,
        tokens=answer.tokens,
        loss=float(surface.loss(size, tokens)),
        flops=float(flops),
        tokens_per_param=tokens / answer.active_params,
        epochs=request.unique_tokens and tokens / request.unique_tokens,
        inference_flops=served and inference_flops(answer.active_params, served),
        params_range=best.params_range,
        tokens_range=best.tokens_range,
        loss_range=interval(surface.resampled(law).loss(size, tokens)) if law.resamples else None,
        law=law,
        limits=limits,
        hyperparameters=hyperparameters(answer.inner_params, tokens),
        laws=comparisons.side_by_side(law, flops),
        smaller=comparisons.smaller_for_longer(surface, size, tokens),
        known_models=comparisons.known(),
        cluster_plan=plan,
        notes=(*notes, *_law_notes(law), CAVEAT),
        warnings=(),
    )
    return replace(budget, warnings=tuple(_warnings(budget, size, best.params)))


def _law_notes(law: Law) -> Iterator[str]:
    if law.rule:
        yield "This law takes the size from a fixed rule, so another size may show a lower loss."
    if law.counts == "non-embedding":
        yield "This law counts parameters without the embeddings."


def _warnings(budget: Budget, size: float, best_size: float) -> Iterator[str]:
    if far := extrapolation(budget.law, size, budget.tokens):
        yield far
    yield from (f"About this law: {doubt}" for doubt in budget.law.unconfirmed)
    if budget.params_range and budget.params_range[1] > WIDE * budget.params_range[0]:
        low, high = map(count, budget.params_range)
        yield f"The law's runs do not determine the size at this budget: it may be from {low} to {high}."
    if budget.epochs and budget.epochs > _MANY_EPOCHS:
        yield f"The data is repeated {count(budget.epochs)} times, and the last repeats add almost nothing."
    if plan := budget.cluster_plan:
        low_batch, high_batch = budget.hyperparameters.batch_tokens
        if not low_batch / 1.5 <= (batch := plan.job.workload.tokens) <= high_batch * 1.5:
            yield (
                f"The batch of {count(batch)} tokens is outside the laws' {count(low_batch)} to "
                f"{count(high_batch)}. The loss does not count what that costs."
            )
        if not 1 / 2.5 < size / best_size < 2.5:
            yield (
                f"The law prefers {count(best_size)} parameters at these FLOPs, but no such shape both fits "
                "this cluster and runs as well on it."
            )
