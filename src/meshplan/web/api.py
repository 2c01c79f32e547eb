"""/api/v1. Each answer is what the command of the same name prints with --json."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response
from pydantic import ConfigDict, SkipValidation

from meshplan.budget.decide import decide
from meshplan.budget.request import BudgetRequest
from meshplan.budget.result import Budget
from meshplan.catalog.hardware import hardware_names
from meshplan.catalog.models import model_names
from meshplan.errors import InputError
from meshplan.estimator.estimate import estimate_job
from meshplan.estimator.result import Estimate
from meshplan.readers.jobs import job_from
from meshplan.search.cancelling import cancellable
from meshplan.search.rank import search
from meshplan.search.request import PlanRequest, Ranking
from meshplan.spec.base import Value
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile
from meshplan.web.plan_question import plan_request
from meshplan.web.problems import Problem
from meshplan.web.replies import NOT_AN_OBJECT, reply
from meshplan.web.scene import PresetOrModel
from meshplan.web.turns import in_turn

router = APIRouter()

_REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"model": Problem, "description": "The input is wrong."},
    413: {"model": Problem, "description": "The request is too large."},
    422: {"model": Problem, "description": "The input is valid, but no answer exists."},
}


def _example(**body: object) -> dict[str, Any]:
    return {"requestBody": {"content": {"application/json": {"example": body}}}}


_SMALL = {
    "model": "llama-3.2-1b",
    "cluster": {"hardware": "h100", "chips": 8},
    "workload": {"seq_len": 2048, "global_batch": 32},
}


class Profiled(Value):
    """These classes only describe the API. A request is read by the same code as a job file."""

    model_config = ConfigDict(defer_build=False)  # FastAPI wants the schema at once
    profile: Profile | None = None


class EstimateBody(Job, Profiled):
    model: PresetOrModel


class PlanBody(PlanRequest, Profiled):
    model: PresetOrModel


class BudgetBody(BudgetRequest, Profiled):
    pass


def _data_and_profile(body: object) -> tuple[dict[str, Any], Profile | None]:
    if not isinstance(body, dict):
        raise InputError(NOT_AN_OBJECT)
    data = {key: value for key, value in body.items() if key != "profile"}
    return data, None if body.get("profile") is None else Profile.parse(body["profile"], at="profile")


async def _searched(request: Request, work: Callable[[], object]) -> Response:
    def while_wanted(is_cancelled: Callable[[], bool]) -> Response:
        with cancellable(is_cancelled):
            result = work()
        return reply(result)

    return await in_turn(request, while_wanted)


@router.get("/models")
def models() -> list[str]:
    """The names that `model` takes in place of a shape."""
    return model_names()


@router.get("/hardware")
def hardware() -> list[str]:
    """The names that `hardware` takes in place of a chip's figures."""
    return hardware_names()


@router.post("/estimate", response_model=Estimate, responses=_REFUSALS, openapi_extra=_example(**_SMALL))
def estimate(body: SkipValidation[EstimateBody]) -> Response:
    """Step time and memory for one job."""
    data, profile = _data_and_profile(body)
    job = job_from(data, files=False)
    return reply(estimate_job(job, profile))


@router.post(
    "/plan",
    response_model=Ranking,
    responses=_REFUSALS,
    openapi_extra=_example(**_SMALL),
)
async def plan(body: SkipValidation[PlanBody], request: Request) -> Response:
    """The best layouts, or none if nothing fits. Keys that are set in `layout` and `stack` are pinned."""
    data, profile = _data_and_profile(body)
    asked = plan_request(data)
    return await _searched(request, lambda: search(asked, profile))


@router.post(
    "/budget",
    response_model=Budget,
    responses=_REFUSALS,
    openapi_extra=_example(flops=1e23),
)
async def budget(body: SkipValidation[BudgetBody], request: Request) -> Response:
    """What to train on a budget of FLOPs, days or money, or to reach a loss."""
    data, profile = _data_and_profile(body)
    return await _searched(request, lambda: decide(BudgetRequest.parse(data), profile))
