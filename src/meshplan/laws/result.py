"""What a fit says. Field names are the JSON keys, and every range is a 95% bootstrap interval."""

from dataclasses import dataclass

from meshplan.formatting import Result
from meshplan.readers.losses import SkippedRow
from meshplan.spec.law import Law

Range = tuple[float, float]


@dataclass(frozen=True)
class Allocation:
    """The best use of a number of training FLOPs. Ranges are None where the law has no resamples."""

    flops: float
    params: float
    tokens: float
    tokens_per_param: float
    loss: float
    params_range: Range | None
    tokens_range: Range | None
    loss_range: Range | None


@dataclass(frozen=True)
class Prediction:
    line: int
    params: float
    tokens: float
    loss: float
    predicted: float
    error: float  # predicted / loss - 1


@dataclass(frozen=True)
class Holdout:
    """A fit to the small runs alone, judged on the rest."""

    fitted_runs: int
    fitted_up_to_flops: float
    mean_error: float  # of the absolute errors
    predictions: tuple[Prediction, ...]  # the largest run is last


@dataclass(frozen=True)
class IsoFlopCurve:
    """Runs of about equal FLOPs, and the lowest point of a parabola through them."""

    flops: float
    params: float
    loss: float
    curvature: float  # loss rises by this times ln(size / params)²
    runs: tuple[tuple[float, float], ...]  # size and loss


@dataclass(frozen=True)
class IsoFlop:
    size_exponent: float  # the best size grows as FLOPs to this power
    curves: tuple[IsoFlopCurve, ...]


@dataclass(frozen=True)
class Fit(Result):
    """The first six fields are the plain form's. All others follow `law`, which counts repeats if any."""

    E: float
    A: float
    B: float
    alpha: float
    beta: float
    objective: float  # the summed Huber loss of the log errors
    law: Law
    law_objective: float
    mean_error: float
    size_exponent: float
    intervals: dict[str, Range]  # of the law's constants and `size_exponent`
    determined: bool  # whether the runs settle how to split a budget between size and tokens
    allocations: tuple[Allocation, ...]
    holdout: Holdout | None
    iso_flop: IsoFlop | None
    runs: tuple[Prediction, ...]
    columns: dict[str, str]
    skipped: tuple[SkippedRow, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    def __repr__(self) -> str:
        constants = ", ".join(f"{name} {value:.4g}" for name, value in self.law.constants.items())
        summary = f"<Fit to {len(self.runs):,} runs: {constants}; mean error {self.mean_error:.1%}>"
        return "\n".join([summary, *self.warnings])
