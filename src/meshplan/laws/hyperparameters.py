"""Batch size and learning rate. The published laws disagree, so each is a range."""

from dataclasses import dataclass

from meshplan.catalog.laws import law_named
from meshplan.laws.surface import Surface, training_flops

CAVEAT = (
    "Batch and learning rate span DeepSeek LLM's law and Step Law, both fitted to far smaller runs. "
    "We could not confirm DeepSeek's batch constants in its paper. Take both as the middle of a sweep."
)


@dataclass(frozen=True)
class Hyperparameters:
    batch_tokens: tuple[float, float]
    learning_rate: tuple[float, float]
    critical_batch_tokens: float  # Kaplan's: a run at this batch takes twice the fewest possible tokens


def deepseek(flops: float) -> tuple[float, float]:
    """Batch in tokens and peak learning rate. https://arxiv.org/abs/2401.02954"""
    return 0.2920 * flops**0.3271, 0.3118 * flops**-0.1250


def step_law(params: float, tokens: float) -> tuple[float, float]:
    """Batch in tokens and peak learning rate. https://github.com/step-law/steplaw"""
    return 0.58 * tokens**0.571, 1.79 * params**-0.713 * tokens**0.307


def hyperparameters(params: float, tokens: float) -> Hyperparameters:
    """For a model of `params` parameters, which both laws count without embeddings."""
    batches, rates = zip(deepseek(training_flops(params, tokens)), step_law(params, tokens), strict=True)
    kaplan_loss = float(Surface.of(law_named("kaplan")).loss(params, tokens))
    return Hyperparameters(
        batch_tokens=(min(batches), max(batches)),
        learning_rate=(min(rates), max(rates)),
        critical_batch_tokens=2e8 / kaplan_loss ** (1 / 0.21),
    )
