"""The flags that turn a speed into days and money, shared by `plan` and `budget`."""

from typing import Annotated, Any

import typer

from meshplan.cost.calendar import Reliability, TrainingRun
from meshplan.errors import InputError, shown
from meshplan.formatting import count, significant
from meshplan.spec.quantity import parse_quantity

_DEFAULT = {name: field.default for name, field in Reliability.model_fields.items()}


def _option(flag: str, text: str) -> Any:
    return typer.Option(flag, metavar="N", help=text, rich_help_panel="Calendar and cost")


PriceOption = Annotated[str | None, _option("--price", "Dollars per chip-hour. Default: an assumed price.")]
MtbfOption = Annotated[
    str | None,
    _option("--mtbf-hours", f"One chip's mean time between failures. Default: {_DEFAULT['mtbf_hours']:,}."),
]
RestartOption = Annotated[
    str | None,
    _option(
        "--restart-minutes", f"From a failure to training again. Default: {_DEFAULT['restart_minutes']}."
    ),
]
CheckpointOption = Annotated[
    str | None,
    _option(
        "--checkpoint-seconds", f"The pause for a checkpoint. Default: {_DEFAULT['checkpoint_seconds']}."
    ),
]
CheckpointEveryOption = Annotated[
    str | None, _option("--checkpoint-every-minutes", "Work between checkpoints. Default: the best interval.")
]


def price_from(price: str | None) -> float | None:
    if price is None:
        return None
    try:
        number = parse_quantity(price.strip().removeprefix("$"))
    except InputError:
        number = 0
    if not 1e-6 <= number <= 1e6:
        raise InputError(f"--price is {shown(price)}, but it should be dollars per chip-hour, such as 2.50.")
    return number


def reliability_from(
    mtbf_hours: str | None,
    restart_minutes: str | None,
    checkpoint_seconds: str | None,
    checkpoint_every_minutes: str | None,
) -> Reliability:
    values = (mtbf_hours, restart_minutes, checkpoint_seconds, checkpoint_every_minutes)
    given = zip(Reliability.model_fields, values, strict=True)
    return Reliability.parse({name: value for name, value in given if value is not None})


def run_summary(run: TrainingRun) -> str:
    """Print `run.assumptions` after it."""
    return (
        f"{count(run.tokens)} tokens take {significant(run.days)} days, {count(run.chip_hours)} "
        "chip-hours and "
        f"${count(run.cost)}{' at an assumed price (see --price)' if run.price_assumed else ''}. "
        "Of those days, "
        f"{significant(run.days - run.ideal_days, 2)} go to checkpoints and to about "
        f"{significant(run.expected_failures, 2)} failures."
    )
