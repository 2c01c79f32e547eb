"""The best split of a budget, with the uncertainty of a fitted law carried through."""

import numpy as np

from meshplan.laws.result import Allocation, Range
from meshplan.laws.surface import Numbers, Surface, tokens_at
from meshplan.spec.law import Law


def interval(samples: Numbers) -> Range:
    low, high = np.quantile(samples, (0.025, 0.975))
    return float(low), float(high)


def allocate(surface: Surface, law: Law, flops: float) -> Allocation:
    params = float(surface.best_params(flops))
    tokens = tokens_at(flops, params)
    ranges: tuple[Range | None, Range | None, Range | None] = (None, None, None)
    if law.resamples:
        others = surface.resampled(law)
        sizes = others.best_params(flops)
        ranges = interval(sizes), interval(tokens_at(flops, sizes)), interval(others.loss(params, tokens))
    return Allocation(flops, params, tokens, tokens / params, float(surface.loss(params, tokens)), *ranges)
