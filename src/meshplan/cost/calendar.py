"""From a speed to days and money, counting failures, restarts and checkpoints.

Failures arrive at random, at any moment, and each loses the work since the last checkpoint. With a mean time
M between them, a restart R and a checkpoint C, an interval T of work takes M·exp(R/M)·(exp((T+C)/M) − 1).
"""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, Field

from meshplan.catalog.hardware import chip_of, hardware_named, usual_flops
from meshplan.errors import NoAnswerError
from meshplan.formatting import Result, seconds
from meshplan.spec.base import Value
from meshplan.spec.cluster import Cluster
from meshplan.spec.quantity import parse_quantity

DAY_S = 86400
LLAMA_3_MTBF_HOURS = round(16384 * 54 * 24 / 419)  # 419 unplanned stops in 54 days on 16,384 GPUs
ASSUMED_H100_PRICE = 2.5
# Give up if a restart and one checkpoint interval take this many times the mean time between failures.
_HOPELESS = 30

_Number = Annotated[float, BeforeValidator(parse_quantity)]


class Reliability(Value):
    """How often a cluster stops, and what each stop and checkpoint costs."""

    mtbf_hours: Annotated[_Number, Field(ge=0.01, le=1e12)] = LLAMA_3_MTBF_HOURS  # of one chip
    restart_minutes: Annotated[_Number, Field(ge=0, le=1e5)] = 10
    checkpoint_seconds: Annotated[_Number, Field(ge=0.001, le=1e5)] = 10  # for which training pauses
    checkpoint_every_minutes: Annotated[_Number, Field(ge=0.01, le=1e7)] | None = None  # None: the best


@dataclass(frozen=True)
class TrainingRun(Result):
    tokens: float
    ideal_days: float  # with no failure and no checkpoint
    days: float
    goodput: float  # ideal_days / days
    expected_failures: float
    checkpoint_interval_s: float
    chip_hours: float
    price_per_chip_hour: float
    price_assumed: bool
    cost: float
    assumptions: tuple[str, ...]


def _cluster_mtbf_s(chips: int, reliability: Reliability) -> float:
    return reliability.mtbf_hours * 3600 / chips


def checkpoint_interval_s(chips: int, reliability: Reliability) -> float:
    """Seconds of work between checkpoints: the user's, or else the interval that loses least."""
    if reliability.checkpoint_every_minutes:
        return reliability.checkpoint_every_minutes * 60
    mtbf = _cluster_mtbf_s(chips, reliability)
    low, high = 0.0, 1.0
    for _ in range(60):  # bisection for the best x = T/M, which solves -ln(1 - x) - x = C/M
        middle = (low + high) / 2
        if middle < 1 and -math.log1p(-middle) - middle < reliability.checkpoint_seconds / mtbf:
            low = middle
        else:
            high = middle
    return high * mtbf


def goodput(chips: int, reliability: Reliability) -> float:
    """The share of calendar time that goes into work that is kept."""
    mtbf = _cluster_mtbf_s(chips, reliability)
    interval = checkpoint_interval_s(chips, reliability)
    restart = reliability.restart_minutes * 60
    attempt = interval + reliability.checkpoint_seconds
    if (restart + attempt) / mtbf > _HOPELESS:
        raise NoAnswerError(
            f"The run never finishes: {chips:,} chips fail every {seconds(mtbf)}, but restarting and "
            f"reaching a checkpoint takes {seconds(restart + attempt)}. Use fewer chips, a longer "
            "mean time between failures, or quicker restarts and checkpoints."
        )
    return interval / (mtbf * math.exp(restart / mtbf) * math.expm1(attempt / mtbf))


def assumed_price(cluster: Cluster) -> float:
    """Dollars per chip-hour: an H100's, times the geometric mean of relative speed and memory bandwidth."""
    chip, h100 = chip_of(cluster), hardware_named("h100")
    speed = usual_flops(chip) / usual_flops(h100)
    return max(
        round(ASSUMED_H100_PRICE * math.sqrt(speed * chip.hbm_bandwidth / h100.hbm_bandwidth), 2), 0.01
    )


def _assumptions(cluster: Cluster, price: float | None, reliability: Reliability) -> tuple[str, ...]:
    origin = " (Llama 3's rate)" if reliability.mtbf_hours == LLAMA_3_MTBF_HOURS else ""
    choice = "as set" if reliability.checkpoint_every_minutes else "the best interval"
    sentences = [
        f"A chip fails every {reliability.mtbf_hours:,g} hours{origin}, so the job stops every "
        f"{seconds(_cluster_mtbf_s(cluster.chips, reliability))}; "
        f"a restart takes {reliability.restart_minutes:g} min.",
        f"A checkpoint pauses training for {reliability.checkpoint_seconds:g} s, every "
        f"{seconds(checkpoint_interval_s(cluster.chips, reliability))} ({choice}).",
    ]
    if price is None:
        scaled = f", scaled by speed and memory bandwidth from ${ASSUMED_H100_PRICE:.2f} for an H100"
        sentences.append(
            f"The price of ${assumed_price(cluster):.2f} a chip-hour is an assumption"
            f"{'' if cluster.hardware == 'h100' else scaled}. Give your own price to replace it."
        )
    return tuple(sentences)


def training_run(
    tokens: float,
    tokens_per_s: float,
    cluster: Cluster,
    price_per_chip_hour: float | None = None,
    reliability: Reliability | None = None,
) -> TrainingRun:
    """The expected calendar time and cost of training on `tokens` at a steady speed."""
    reliability = reliability or Reliability()
    price = assumed_price(cluster) if price_per_chip_hour is None else price_per_chip_hour
    ideal_s = tokens / tokens_per_s
    share = goodput(cluster.chips, reliability)
    calendar_s = ideal_s / share
    chip_hours = calendar_s / 3600 * cluster.chips
    return TrainingRun(
        tokens=tokens,
        ideal_days=ideal_s / DAY_S,
        days=calendar_s / DAY_S,
        goodput=share,
        expected_failures=calendar_s / _cluster_mtbf_s(cluster.chips, reliability),
        checkpoint_interval_s=checkpoint_interval_s(cluster.chips, reliability),
        chip_hours=chip_hours,
        price_per_chip_hour=price,
        price_assumed=price_per_chip_hour is None,
        cost=chip_hours * price,
        assumptions=_assumptions(cluster, price_per_chip_hour, reliability),
    )
