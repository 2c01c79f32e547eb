"""What to train. Field names are the JSON keys."""

from dataclasses import dataclass
from typing import Any

from meshplan.cost.calendar import TrainingRun
from meshplan.estimator.result import Estimate
from meshplan.formatting import Result, count
from meshplan.laws.hyperparameters import Hyperparameters
from meshplan.laws.result import Range
from meshplan.spec.job import Job
from meshplan.spec.law import Law


@dataclass(frozen=True)
class Limits:
    """What shaped the answer besides the budget."""

    inference_tokens: float | None
    unique_tokens: float | None
    max_active_params: float | None


@dataclass(frozen=True)
class LawAnswer:
    """One law's optimum at the same FLOPs, without the limits. Losses of different laws do not compare."""

    law: str
    title: str
    params: float  # as the law counts them
    tokens: float
    tokens_per_param: float
    loss: float
    extrapolates: bool
    unconfirmed: bool


@dataclass(frozen=True)
class Smaller:
    """A smaller model, trained for longer. Fields are None where no training brings it to the same loss."""

    share: float  # of the chosen size
    active_params: float
    loss_at_budget: float
    tokens: float | None  # to reach the chosen model's loss
    extra_flops: float | None  # as a share of the budget
    break_even_inference_tokens: float | None


@dataclass(frozen=True)
class KnownModel:
    name: str
    params: float
    tokens: float
    flops: float
    tokens_per_param: float


@dataclass(frozen=True)
class Candidate:
    """One shape at its fastest layout. Fields are None where no layout fits."""

    params: int
    active_params: int
    layers: int
    hidden: int
    batch: int  # sequences
    tokens_per_s: float | None = None
    mfu: float | None = None
    tokens: int | None = None
    loss: float | None = None
    days: float | None = None
    layout: str | None = None
    chosen: bool = False


@dataclass(frozen=True)
class ClusterPlan:
    job: Job
    estimate: Estimate
    config: dict[str, Any]  # a config.json for transformers
    steps: int
    run: TrainingRun
    candidates: tuple[Candidate, ...]  # the shapes that were tried, smallest first


@dataclass(frozen=True)
class Budget(Result):
    params: float
    active_params: float
    tokens: float
    loss: float
    flops: float  # 6 × active_params × tokens
    tokens_per_param: float  # for each active one
    epochs: float | None
    inference_flops: float | None
    params_range: Range | None  # 95% intervals, for a fitted law: of the best active size at these FLOPs,
    tokens_range: Range | None  # of its tokens,
    loss_range: Range | None  # and of the chosen model's loss
    law: Law
    limits: Limits
    hyperparameters: Hyperparameters
    laws: tuple[LawAnswer, ...]
    smaller: tuple[Smaller, ...]
    known_models: tuple[KnownModel, ...]
    cluster_plan: ClusterPlan | None
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    def __repr__(self) -> str:
        active = f" ({count(self.active_params)} active)" if self.active_params < self.params else ""
        summary = (
            f"<Budget {count(self.params)} parameters{active} on {count(self.tokens)} tokens: "
            f"loss {self.loss:.4g}, {count(self.flops)} FLOPs>"
        )
        return "\n".join([summary, *self.warnings])
