"""A scheme's time for arithmetic and for communication, and what follows if they overlap perfectly."""

from dataclasses import dataclass

from meshplan.roofline.expression import Expression, Symbol, larger


@dataclass(frozen=True)
class SchemeTimes:
    key: str
    title: str
    timed: str  # the work that the times cover
    math: Symbol
    comms: Symbol
    ratio: Symbol
    exposed: Symbol
    compute_bound: Symbol

    @property
    def formulas(self) -> tuple[Symbol, ...]:
        return self.math, self.comms, self.ratio, self.exposed, self.compute_bound


def scheme_times(key: str, title: str, timed: str, *, math: Expression, comms: Expression) -> SchemeTimes:
    t_math = Symbol(f"{key}_math", "T_math", f"{title}: arithmetic in {timed}", "s", math)
    t_comms = Symbol(f"{key}_comms", "T_comms", f"{title}: communication in {timed}", "s", comms)
    ratio = Symbol(
        f"{key}_ratio", "r", f"{title}: above 1, communication can hide", "ratio", t_math / t_comms
    )
    exposed = Symbol(
        f"{key}_exposed", "T_exposed", f"{title}: time spent waiting", "s", larger(t_comms - t_math, 0)
    )
    bound = Symbol(
        f"{key}_compute_bound",
        "compute-bound",
        f"{title}: whether it is compute-bound",
        "flag",
        t_math > t_comms,
    )
    return SchemeTimes(key, title, timed, t_math, t_comms, ratio, exposed, bound)
