"""Loss as a function of size and tokens, and the best points on it. Everything broadcasts over arrays."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from meshplan.spec.law import Law, Rule

Numbers = Any  # a float, or an array of them

LEAST_FLOPS, MOST_FLOPS = 1e9, 1e32
_STEP = 1.001  # for slopes by central differences


def training_flops(params: Numbers, tokens: Numbers) -> Numbers:
    return 6 * params * tokens


def tokens_at(flops: Numbers, params: Numbers) -> Numbers:
    return flops / (6 * params)


def inference_flops(params: Numbers, tokens: Numbers) -> Numbers:
    return 2 * params * tokens


def worth(excess: Numbers, decay: Numbers) -> Numbers:
    """What 1 + `excess` passes over the same data are worth, in fresh passes."""
    return 1 - decay * np.expm1(-excess / decay)


def _boundary(too_small: Callable[[Numbers], Numbers], low: Numbers, high: Numbers) -> Numbers:
    """Where `too_small` turns false, by bisection on a log scale."""
    for _ in range(44):
        middle = np.sqrt(low * high)
        below = too_small(middle)
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return high


@dataclass(frozen=True)
class Surface:
    """A law with a user's limits on data, size and serving. With resamples, its constants are arrays."""

    E: Numbers
    A: Numbers
    B: Numbers
    alpha: Numbers
    beta: Numbers
    token_decay: Numbers = None
    param_decay: Numbers = None
    power: float = 1
    rule: Rule | None = None
    unique_tokens: Numbers = np.inf  # counts only where the decays are given
    inference_tokens: float = 0
    max_params: float = np.inf

    @classmethod
    def of(cls, law: Law, **limits: Numbers) -> Self:
        return cls(**law.constants, power=law.power, rule=law.rule, **limits)

    def resampled(self, law: Law) -> Self:
        """The same limits under each of the law's bootstrap resamples."""
        return replace(self, **dict(zip(law.constants, np.array(law.resamples).T, strict=False)))

    def loss(self, params: Numbers, tokens: Numbers) -> Numbers:
        return self.E + self._reducible(params, tokens)

    def _reducible(self, params: Numbers, tokens: Numbers) -> Numbers:
        """The loss above E. With repeated data, `suited` is the best size for the unique tokens."""
        if self.token_decay is not None:
            fresh = np.minimum(tokens, self.unique_tokens)
            log_suited = (np.log(self._balance) + self.beta * np.log(fresh)) / self.alpha
            suited = np.exp(np.clip(log_suited, 0, np.log(params)))
            params = suited * worth(params / suited - 1, self.param_decay)
            tokens = fresh * worth(tokens / fresh - 1, self.token_decay)
        return (self.A / params**self.alpha + self.B / tokens**self.beta) ** self.power

    @property
    def _balance(self) -> Numbers:
        return self.alpha * self.A / (self.beta * self.B)

    @property
    def size_exponent(self) -> Numbers:
        """The best size grows as FLOPs to this power."""
        return self.beta / (self.alpha + self.beta)

    def gain_from_tokens(self, params: Numbers, tokens: Numbers) -> Numbers:
        """How far the loss falls for each unit of ln(tokens)."""
        fall = self._reducible(params, tokens / _STEP) - self._reducible(params, tokens * _STEP)
        return fall / (2 * np.log(_STEP))

    def _gain_from_params(self, params: Numbers, tokens: Numbers) -> Numbers:
        fall = self._reducible(params / _STEP, tokens) - self._reducible(params * _STEP, tokens)
        return fall / (2 * np.log(_STEP))

    def best_params(self, flops: Numbers) -> Numbers:
        """The size to train with these FLOPs.

        With inference, it is the size at which no other model of the same loss takes fewer lifetime FLOPs.
        """
        most = tokens_at(flops, 1.0)

        def too_small(params: Numbers) -> Numbers:
            tokens = tokens_at(flops, params)
            lifetime = 1 + inference_flops(params, self.inference_tokens) / flops
            return self._gain_from_params(params, tokens) > lifetime * self.gain_from_tokens(params, tokens)

        if self.rule:
            best = self.rule.coefficient * flops**self.rule.exponent
        elif self.token_decay is None and not self.inference_tokens:
            log_best = np.log(self._balance) / (self.alpha + self.beta) + self.size_exponent * np.log(most)
            best = np.exp(np.clip(log_best, 0, np.log(most)))
        else:
            best = _boundary(too_small, 1.0, most)
        return np.minimum(best, self.max_params)

    def best_loss(self, flops: Numbers) -> Numbers:
        params = self.best_params(flops)
        return self.loss(params, tokens_at(flops, params))

    def flops_for(self, loss: float) -> float:
        """The training FLOPs whose best model reaches this loss; infinite if none does."""
        if self.best_loss(MOST_FLOPS) > loss:
            return np.inf
        return float(_boundary(lambda flops: self.best_loss(flops) > loss, LEAST_FLOPS, MOST_FLOPS))

    def tokens_for(self, params: Numbers, loss: float) -> Numbers:
        """The tokens that bring this size to this loss; infinite if no number does."""
        most = tokens_at(MOST_FLOPS * 1e3, params)
        tokens = _boundary(lambda tokens: self.loss(params, tokens) > loss, 1.0, most)
        return np.where(self.loss(params, most) > loss, np.inf, tokens)
