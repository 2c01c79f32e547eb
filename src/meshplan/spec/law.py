"""A scaling law: loss = E + (A/N^alpha + B/D^beta)^power, for N parameters and D tokens."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from meshplan.spec.base import Amount, Value
from meshplan.spec.quantity import parse_quantity

MAX_RESAMPLES = 10_000

Exponent = Annotated[Amount, Field(ge=1e-3, le=3)]
Coefficient = Annotated[Amount, Field(ge=1e-60, le=1e80)]
Decay = Annotated[Amount, Field(ge=1e-3, le=1e6)]
Floor = Annotated[float, Field(ge=0, le=1e6), BeforeValidator(parse_quantity)]


class Repetition(Value):
    """How fast repeats lose their worth. Endless repeats of U tokens are worth U·(1 + token_decay)."""

    token_decay: Decay
    param_decay: Decay  # the same for parameters beyond the best size for U


class Rule(Value):
    """An allocation that is stated, not derived from the loss: N = coefficient · FLOPs^exponent."""

    coefficient: Coefficient
    exponent: Annotated[Amount, Field(le=1)]


class Extent(Value):
    """The least and the most in the runs that a law was fitted to."""

    params: tuple[Amount, Amount]
    tokens: tuple[Amount, Amount]
    tokens_per_param: tuple[Amount, Amount]


class Law(Value):
    version: Literal[1] = 1
    name: str = "own"
    title: str = "Your own law"
    source: str | None = None
    E: Floor
    A: Coefficient
    B: Coefficient
    alpha: Exponent
    beta: Exponent
    power: Annotated[Exponent, Field(le=1)] = 1
    counts: Literal["all", "non-embedding", "active"] = "all"  # which parameters N counts
    repetition: Repetition | None = None
    rule: Rule | None = None
    fitted_on: Extent | None = None
    unconfirmed: tuple[str, ...] = ()  # what about the law should not be relied on
    # `constants` again for each bootstrap resample. Long, so only the law's file holds them.
    resamples: tuple[tuple[Annotated[float, Field(ge=0, le=1e80)], ...], ...] = Field(
        default=(), max_length=MAX_RESAMPLES, exclude=True, repr=False
    )

    @model_validator(mode="after")
    def _whole_resamples(self) -> Self:
        width = len(self.constants)
        if any(len(row) != width or min(row[1:]) <= 0 or max(row[3:5]) > 3 for row in self.resamples):
            raise ValueError(
                f"each of resamples should hold {', '.join(self.constants)}. Fit again, or remove resamples."
            )
        return self

    @property
    def constants(self) -> dict[str, float]:
        plain = {"E": self.E, "A": self.A, "B": self.B, "alpha": self.alpha, "beta": self.beta}
        return plain | dict(self.repetition or ())

    @property
    def formula(self) -> str:
        n, d = ("N_eff", "D_eff") if self.repetition else ("N", "D")
        terms = f"{self.A:.5g}/{n}^{self.alpha:.4g} + {self.B:.5g}/{d}^{self.beta:.4g}"
        if self.power != 1:
            terms = f"({terms})^{self.power:g}"
        return f"L = {self.E:.4g} + {terms}" if self.E else f"L = {terms}"

    def to_file(self) -> dict[str, Any]:
        """The data of a law's file, which `parse` takes."""
        data = self.model_dump(mode="json", exclude_defaults=True)
        return {"version": self.version, **data, "resamples": [list(row) for row in self.resamples]}
