"""The Plan view's routes. The ranking comes first; slower figures are asked for when they are in sight."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from anyio import from_thread
from fastapi import APIRouter, Request
from fastapi.responses import Response

from meshplan.charts import plan as words
from meshplan.charts.layout import breakdown_chart, memory_chart, versus_chart
from meshplan.charts.page import Chart, Fact, Link, Table
from meshplan.charts.ranks import ranks_chart
from meshplan.charts.search import cloud_chart, nearby_sizes, scaling_chart
from meshplan.charts.theme import Figure
from meshplan.charts.timeline import timeline_chart
from meshplan.charts.wording import for_page
from meshplan.cost.calendar import TrainingRun
from meshplan.errors import InputError, NoAnswerError
from meshplan.search.describe import degrees_text, details_text
from meshplan.search.rank import CloudPoint, cloud, search
from meshplan.search.request import Plan, Ranking
from meshplan.search.scaling import scaling_table
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile
from meshplan.web.plan_question import Pins, Question, Search, pins_of
from meshplan.web.replies import reply
from meshplan.web.scene import Body
from meshplan.web.turns import SEARCH_SLOT

router = APIRouter()


@dataclass(frozen=True)
class Versus:
    caption: str
    table: Table | None = None
    figure: Figure | None = None


@dataclass(frozen=True)
class Answer:
    title: str
    subtitle: str
    verdict: str
    facts: list[Fact]
    why: str
    fixes: tuple[str, ...]
    searched: str
    ranking: Table
    pins: list[dict[str, Any]]  # for each row
    verdicts: list[str]  # likewise
    pick: int
    job: Job
    charts: dict[str, Chart]
    nearest: list[Link]
    notes: list[str]
    versus: Versus | None


@lru_cache(maxsize=8)
def _ranking(asked: Search) -> Ranking:
    """Kept, so that choosing another row or another price needs no search."""
    return search(asked.request(), asked.profile)


@lru_cache(maxsize=2)
def _cloud(asked: Search) -> list[CloudPoint]:
    return cloud(asked.request(), asked.profile, words.CLOUD_POINTS)


def _plans(ranking: Ranking) -> tuple[Plan, ...]:
    return ranking.plans or tuple(filter(None, [ranking.nearest_miss]))


def _chosen(ranking: Ranking, question: Question) -> Plan:
    return _plans(ranking)[: question.pick][-1]


def _run(question: Question, plan: Plan) -> tuple[TrainingRun | None, tuple[str, ...]]:
    try:
        run = question.terms.of(plan)
    except NoAnswerError as error:
        return None, (str(error),)
    return run, run.assumptions


def _pinned(question: Question) -> str:
    pins = [f"{key} {value}" for key, value in question if key in Pins.model_fields and value is not None]
    if len(pins) > 4:
        return f" {len(pins)} values are pinned."
    return f" Pinned: {', '.join(pins).lower()}." * bool(pins)


def _why(ranking: Ranking, chosen: Plan) -> str:
    first = _plans(ranking)[0]
    if chosen is first:
        return ranking.why
    slower = chosen.estimate.step_time_s / first.estimate.step_time_s - 1
    return f"Shown: {degrees_text(chosen.job)}, {slower:.1%} slower than the first. {ranking.why}"


def _versus(question: Question, chosen: Plan) -> Versus | None:
    if question.versus is None:
        return None
    try:
        other = _plans(_ranking(question.search().model_copy(update=dict(question.versus))))[0]
    except (InputError, NoAnswerError) as error:
        return Versus(f"The other layout cannot run here. {error}")
    columns = []
    for plan in (chosen, other):
        cells = {
            "Layout": degrees_text(plan.job),
            "Trainer": plan.job.stack.framework,
            "Settings": details_text(plan.job),
        }
        facts = words.plan_facts(plan.estimate, _run(question, plan)[0])
        columns.append(
            cells | {fact.label: fact.value for fact in facts} | {"Fit": plan.estimate.memory.verdict}
        )
    table = Table(("", "Chosen", "Other"), [(key, *(each[key] for each in columns)) for key in columns[0]], 3)
    change = other.estimate.step_time_s / chosen.estimate.step_time_s - 1
    caption = f"A step of the other takes {abs(change):.1%} {'longer' if change >= 0 else 'less'}."
    return Versus(caption, table, versus_chart({"chosen": chosen.estimate, "other": other.estimate}).figure)


@router.post("/plan", dependencies=[SEARCH_SLOT])
def plan(question: Question) -> Response:
    ranking = _ranking(question.search())
    chosen = _chosen(ranking, question)
    plans, job, estimate = _plans(ranking), chosen.job, chosen.estimate
    run, assumptions = _run(question, chosen)
    charts = {
        "breakdown": breakdown_chart(estimate),
        "memory": memory_chart(estimate.memory),
        "ranks": ranks_chart(job),
    }
    answer = Answer(
        title=f"{job.model.name} on {words.cluster_text(job)}",
        subtitle=words.work_text(job),
        verdict=estimate.memory.verdict,
        facts=words.plan_facts(estimate, run),
        why=_why(ranking, chosen),
        fixes=ranking.fixes,
        searched=words.searched_text(ranking) + _pinned(question),
        ranking=words.ranking_table(plans),
        pins=[pins_of(each.job) for each in plans],
        verdicts=[each.estimate.memory.verdict for each in plans],
        pick=min(question.pick, len(plans)),
        job=job,
        charts=charts,
        nearest=[link for link in words.nearest_links(estimate) if link.safe],
        notes=[*map(for_page, (*ranking.notes, *estimate.notes, *assumptions))],
        versus=_versus(question, chosen),
    )
    return reply(answer)


@router.post("/plan/cloud", dependencies=[SEARCH_SLOT])
def every_layout(question: Question) -> Response:
    points = _cloud(question.search().unpinned())
    chosen = _chosen(_ranking(question.search()), question)
    pins = [{"trainer": point.framework, **point.layout} for point in points]
    return reply({"chart": cloud_chart(points, chosen), "pins": pins})


@router.post("/plan/scaling", dependencies=[SEARCH_SLOT])
def scaling(asked: Search, request: Request) -> Response:
    rows = []
    for size in nearby_sizes(asked.request()):
        if from_thread.run(request.is_disconnected):
            break
        rows += scaling_table([size], asked.profile)
    return reply({"chart": scaling_chart(rows)})


class OneJob(Body):
    job: Job
    profile: Profile | None = None


@router.post("/plan/timeline", dependencies=[SEARCH_SLOT])
def timeline(asked: OneJob) -> Response:
    return reply({"chart": timeline_chart(asked.job, asked.profile)})


class ExportQuestion(Body):
    job: Job
    to: str | None = None


@router.post("/plan/export")
def export(asked: ExportQuestion) -> Response:
    from meshplan.handoff.export import export_files

    return reply(export_files(asked.job, asked.to, slurm=True))
