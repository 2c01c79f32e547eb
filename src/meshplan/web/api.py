"""/api/v1. Each answer is what the command of the same name prints with --json."""

from typing import Any

from fastapi import APIRouter
from fastapi.responses import Response

from meshplan.budget.decide import decide
from meshplan.budget.request import BudgetRequest
from meshplan.budget.result import Budget
from meshplan.catalog.hardware import hardware_names
from meshplan.catalog.models import model_names
from meshplan.estimator.estimate import estimate_job
from meshplan.estimator.result import Estimate
from meshplan.search.rank import search
from meshplan.search.request import PlanRequest, Ranking
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile
from meshplan.web.problems import Problem
from meshplan.web.replies import reply
from meshplan.web.scene import Body, PresetOrModel
from meshplan.web.turns import SEARCH_SLOT

router = APIRouter()

_REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"model": Problem, "description": "The input is wrong."},
    413: {"model": Problem, "description": "The request is too large."},
    422: {"model": Problem, "description": "The input is sound, but no answer exists."},
}


def _example(**body: object) -> dict[str, Any]:
    return {"requestBody": {"content": {"application/json": {"example": body}}}}


_SMALL = {
    "model": "llama-3.2-1b",
    "cluster": {"hardware": "h100", "chips": 8},
    "workload": {"seq_len": 2048, "global_batch": 32},
}


class Profiled(Body):
    profile: Profile | None = None


class EstimateBody(Job, Profiled):
    model: PresetOrModel


class PlanBody(PlanRequest, Profiled):
    model: PresetOrModel


class BudgetBody(BudgetRequest, Profiled):
    pass


@router.get("/models")
def models() -> list[str]:
    """The names that `model` takes in place of a shape."""
    return model_names()


@router.get("/hardware")
def hardware() -> list[str]:
    """The names that `hardware` takes in place of a chip's figures."""
    return hardware_names()


@router.post("/estimate", response_model=Estimate, responses=_REFUSALS, openapi_extra=_example(**_SMALL))
def estimate(body: EstimateBody) -> Response:
    """Step time and memory for one job."""
    return reply(estimate_job(body, body.profile))


@router.post(
    "/plan",
    response_model=Ranking,
    responses=_REFUSALS,
    openapi_extra=_example(**_SMALL),
    dependencies=[SEARCH_SLOT],
)
def plan(body: PlanBody) -> Response:
    """The best layouts, or none if nothing fits. Keys that are set in `layout` and `stack` are pinned."""
    return reply(search(body, body.profile))


@router.post(
    "/budget",
    response_model=Budget,
    responses=_REFUSALS,
    openapi_extra=_example(flops=1e23),
    dependencies=[SEARCH_SLOT],
)
def budget(body: BudgetBody) -> Response:
    """What to train on a budget of FLOPs, days or money, or to reach a loss."""
    return reply(decide(body, body.profile))
