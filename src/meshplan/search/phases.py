"""A run of several phases: each gets its own layout, but keeps its neighbour's when a change gains little."""

import unicodedata
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from meshplan.cost.calendar import TrainingRun
from meshplan.errors import InputError, NoAnswerError
from meshplan.formatting import Result
from meshplan.readers.documents import check_version
from meshplan.readers.jobs import request_from
from meshplan.search.request import Plan, PlanRequest
from meshplan.search.scaling import RunTerms
from meshplan.search.winner import fastest, quicker_than
from meshplan.spec.base import Amount, Count, Value
from meshplan.spec.batch import sequences_in
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile
from meshplan.trainers.registry import trainer_of_framework

MAX_PHASES = 32
WORTH_A_CHANGE = 1.03  # a new layout means a resharded checkpoint, and a new launch to try out
_KEPT = ("tp", "cp", "pp", "ep", "etp", "zero", "vpp", "schedule", "first_stage_less", "last_stage_less")
_SHARED = ("model", "cluster", "trainers", "layout", "stack", "recipe")


class _Phase(Value):
    """A key that is left out stays as it was in the phase before."""

    name: Annotated[str, Field(max_length=100)] | None = None
    tokens: Annotated[Amount, Field(ge=1, le=1e20)]
    seq_len: Count | None = None
    document_len: Count | None = None
    batch: Count | None = None
    batch_tokens: Count | None = None
    precision: str | None = None

    @field_validator("name")
    @classmethod
    def _on_one_line(cls, name: str | None) -> str | None:
        if name and any(unicodedata.category(letter) == "Cc" for letter in name):
            raise ValueError("it holds a line break or another control character. Remove that.")
        return name

    @model_validator(mode="after")
    def _one_batch(self) -> Self:
        if self.batch and self.batch_tokens:
            raise ValueError("batch and batch_tokens both set the batch. Give one of them.")
        return self


class _PhasesFile(Value):
    version: Literal[1] = 1
    model: Any
    cluster: Any
    phases: Annotated[tuple[_Phase, ...], Field(min_length=1, max_length=MAX_PHASES)]
    trainers: Any = None
    layout: Any = None
    stack: Any = None
    recipe: Any = None


@dataclass(frozen=True)
class Phase:
    name: str
    tokens: float
    request: PlanRequest


def phases_from(data: Any, *, files: bool = True) -> list[Phase]:
    """From the plain data of a file of phases."""
    check_version(data, "file of phases")
    run, keys, phases = _PhasesFile.parse(data), dict[str, Any](), []
    shared = {key: value for key in _SHARED if (value := getattr(run, key)) is not None}
    for number, phase in enumerate(run.phases, 1):
        if phase.batch or phase.batch_tokens:
            keys |= {"batch": None, "batch_tokens": None}
        keys |= phase.model_dump(include=phase.model_fields_set - {"name", "tokens"})
        name = phase.name or f"phase {number}"
        workload = {key: value for key, value in keys.items() if value is not None}
        try:
            if "seq_len" not in workload or not workload.keys() & {"batch", "batch_tokens"}:
                raise InputError("it needs seq_len, and batch or batch_tokens. Add them.")
            tokens = workload.pop("batch_tokens", None)
            batch = (
                sequences_in(tokens, workload["seq_len"], f"batch_tokens {tokens}")
                if tokens
                else workload.pop("batch")
            )
            request = request_from(shared | {"workload": workload | {"global_batch": batch}}, files=files)
            phases.append(Phase(name, phase.tokens, PlanRequest.parse(request)))
        except InputError as error:
            is_shared = (error.field or "").partition(".")[0] in _SHARED
            raise (error if is_shared else error.within(f"In {name}")) from None
        shared |= {"model": phases[-1].request.model}
    return phases


@dataclass(frozen=True)
class PlannedPhase(Result):
    name: str
    plan: Plan
    run: TrainingRun
    keeps_layout: bool  # whether it has the layout of the phase before it


@dataclass(frozen=True)
class PhasedRun(Result):
    phases: tuple[PlannedPhase, ...]
    tokens: float
    days: float
    chip_hours: float
    cost: float


def _kept_keys(job: Job) -> dict[str, Any]:
    return {key: getattr(job.layout, key) for key in _KEPT}


def _plan(phase: Phase, neighbour: Plan | None, profile: Profile | None) -> Plan:
    best = fastest(phase.request, profile)
    if best is None:
        raise NoAnswerError(
            f"Nothing is legal and fits in {phase.name}. Plan that phase alone to see what would."
        )
    if neighbour is None:
        return best
    trainer = trainer_of_framework(neighbour.job.stack.framework)
    same = phase.request.changed("layout", **_kept_keys(neighbour.job)).model_copy(
        update={"trainers": (trainer,)}
    )
    return quicker_than(same, profile, WORTH_A_CHANGE * best.estimate.step_time_s) or best


def plan_phases(phases: list[Phase], terms: RunTerms, profile: Profile | None = None) -> PhasedRun:
    """The longest phase chooses freely, and the others prefer its layout. `terms.tokens` is not read."""
    longest = max(range(len(phases)), key=lambda at: phases[at].tokens)
    plans = {longest: _plan(phases[longest], None, profile)}
    # A checkpoint seldom moves from one trainer to another.
    trainers = {"trainers": (trainer_of_framework(plans[longest].job.stack.framework),)}
    for at in (*range(longest + 1, len(phases)), *range(longest - 1, -1, -1)):
        phase = replace(phases[at], request=phases[at].request.model_copy(update=trainers))
        plans[at] = _plan(phase, plans[at - 1 if at > longest else at + 1], profile)
    planned = tuple(
        PlannedPhase(
            phase.name,
            plans[at],
            replace(terms, tokens=phase.tokens).of(plans[at]),
            at > 0 and _kept_keys(plans[at].job) == _kept_keys(plans[at - 1].job),
        )
        for at, phase in enumerate(phases)
    )
    return PhasedRun(
        planned,
        *(
            sum(getattr(each.run, key) for each in planned)
            for key in ("tokens", "days", "chip_hours", "cost")
        ),
    )
