"""An answer beside the other laws' answers, smaller models and well-known ones."""

from math import isfinite

from meshplan.budget.result import KnownModel, LawAnswer, Smaller
from meshplan.catalog.laws import known_models, law_named, law_names
from meshplan.laws.extrapolation import extrapolation
from meshplan.laws.surface import Surface, inference_flops, tokens_at, training_flops
from meshplan.spec.law import Law

_SHARES = (0.75, 0.5, 0.25, 0.1)


def _answer(law: Law, flops: float) -> LawAnswer:
    surface = Surface.of(law)
    params = float(surface.best_params(flops))
    tokens = tokens_at(flops, params)
    loss, far = float(surface.loss(params, tokens)), bool(extrapolation(law, params, tokens))
    return LawAnswer(law.name, law.title, params, tokens, tokens / params, loss, far, bool(law.unconfirmed))


def side_by_side(chosen: Law, flops: float) -> tuple[LawAnswer, ...]:
    """The chosen law first."""
    others = [law for law in map(law_named, law_names()) if law.title != chosen.title]
    return tuple(_answer(law, flops) for law in (chosen, *others))


def smaller_for_longer(surface: Surface, params: float, tokens: float) -> tuple[Smaller, ...]:
    flops, loss, rows = training_flops(params, tokens), surface.loss(params, tokens), []
    for share in _SHARES:
        size = share * params
        at_budget, needed = float(surface.loss(size, tokens / share)), float(surface.tokens_for(size, loss))
        if isfinite(needed):
            extra = training_flops(size, needed) - flops
            break_even = max(extra, 0) / inference_flops(params - size, 1)
            rows.append(Smaller(share, size, at_budget, needed, extra / flops, break_even))
        else:
            rows.append(Smaller(share, size, at_budget, None, None, None))
    return tuple(rows)


def known() -> tuple[KnownModel, ...]:
    models = (
        KnownModel(name, params, tokens, training_flops(params, tokens), tokens / params)
        for name, params, tokens in known_models()
    )
    return tuple(sorted(models, key=lambda model: model.flops))
