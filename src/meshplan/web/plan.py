"""The Plan view's first answer: the ranking, and all that is quick to say of the chosen layout."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from meshplan.charts import plan as words
from meshplan.charts.key import key_of
from meshplan.charts.layout import breakdown_chart, memory_chart
from meshplan.charts.page import Chart, Fact, Link, Table
from meshplan.charts.ranks import ranks_chart
from meshplan.cost.calendar import TrainingRun
from meshplan.errors import InputError, NoAnswerError
from meshplan.estimator.estimate import estimate_job
from meshplan.search.describe import degrees_text
from meshplan.search.rank import search
from meshplan.search.request import Plan, Ranking
from meshplan.search.winner import fastest, is_exportable
from meshplan.spec.job import Job
from meshplan.trainers.presets import recipe_of
from meshplan.web.labels import LABELS, for_page, worded
from meshplan.web.plan_compare import Versus, side_by_side
from meshplan.web.plan_offers import Offer, nearby_text, offer
from meshplan.web.plan_question import STACK_KEYS, Pins, Question, Search, flattened, pins_of

_UNDECIDED = "Its launch file has options that are not modelled, and could change whether it fits. "


@dataclass(frozen=True)
class Answer:
    title: str
    subtitle: str
    verdict: str
    brief: str  # step time and memory in one line
    facts: list[Fact]
    why: str
    is_blocked: bool  # nothing fits, or the trainer refuses the job
    offers: list[Offer]
    searched: str
    ranking: Table
    key: dict[str, str]  # what the terms in the ranking mean
    pins: list[dict[str, Any]]  # for each row
    verdicts: list[str]  # likewise
    pick: int  # the chosen row, from 1
    job: Job
    recipe: dict[str, Any]  # every key as it is priced, by its key in the page
    tokens: float
    charts: dict[str, Chart]
    nearest: list[Link]
    notes: list[str]
    versus: Versus | None


@lru_cache(maxsize=8)
def _ranking(asked: Search) -> Ranking:
    """Cached, so that choosing another row or another price needs no search."""
    if not asked.exact:
        return search(asked.request(), asked.profile)
    job = asked.job()
    estimate = estimate_job(job, asked.profile)
    better = "faster layouts" if estimate.fits else "layouts that fit"
    return Ranking(
        searched=1,
        search_cpu_s=0,
        plans=(Plan(job, estimate, is_exportable(job)),),
        why=f"This is the job exactly as it was stated. “Unpin all”, below, searches for {better}.",
        too_close_to_call=0,
        nearest_miss=None,
        fixes=(estimate.refusal,) if estimate.refusal else (),
        notes=(),
    )


def _held(asked: Search, pins: Pins) -> Plan:
    """A layout that was picked earlier, under the present question."""
    held = asked.holding(pins)
    try:
        return words.shown_plans(_ranking(held))[0]
    except InputError:
        if pins.shard is None:
            raise
        # The search chose this group for another number of chips, so it may choose again.
        return words.shown_plans(_ranking(held.model_copy(update={"shard": None})))[0]


def _choose(question: Question, plans: list[Plan]) -> tuple[Plan, str]:
    """The layout to show, and a remark if it is not the one that was asked for."""
    if question.chosen is None:
        return plans[: question.pick][-1], ""
    wanted = question.chosen.pinned().items()
    if ranked := next((plan for plan in plans if wanted <= pins_of(plan.job).items()), None):
        return ranked, ""
    try:
        held = _held(question.search(), question.chosen)
    except (InputError, NoAnswerError):
        return plans[0], "The layout that you chose cannot run here, so the first is shown. "
    return next((plan for plan in plans if pins_of(plan.job) == pins_of(held.job)), held), ""


def _run(question: Question, plan: Plan) -> tuple[TrainingRun | None, tuple[str, ...]]:
    try:
        run = question.terms.of(plan)
    except NoAnswerError as error:
        return None, (str(error),)
    return run, run.assumptions


def _facts(question: Question, plan: Plan) -> list[Fact]:
    return words.plan_facts(plan.estimate, _run(question, plan)[0], is_decided=question.is_decided)


def _pinned(question: Question) -> str:
    pins = [
        f"{LABELS.get(f'plan.{key}', key)} {str(value).lower()}" for key, value in question.pinned().items()
    ]
    if len(pins) > 4:
        return f" {len(pins)} values are pinned."
    return f" Pinned: {', '.join(pins)}." * bool(pins)


def _why(ranking: Ranking, chosen: Plan) -> str:
    first = words.shown_plans(ranking)[0]
    if chosen is first:
        return ranking.why
    slower = chosen.estimate.step_time_s / first.estimate.step_time_s - 1
    speed = f"{abs(slower):.1%} {'slower' if slower >= 0 else 'faster'} than the first"
    remark = speed if chosen.estimate.fits else "which runs out of memory"
    return f"Shown: {degrees_text(chosen.job)}, {remark}. {ranking.why}"


def _other_trainer(asked: Search) -> Plan | None:
    try:
        return fastest(asked.model_copy(update={"trainer": None}).request(), asked.profile)
    except InputError:
        return None


@lru_cache(maxsize=8)
def _offers(asked: Search) -> list[Offer]:
    """The smallest change first, and then the plans with another batch or fewer chips."""
    ranking = _ranking(asked)
    best = words.shown_plans(ranking)[0]
    changes = {each.change: Plan(each.job, each.estimate) for each in ranking.alternatives}
    if not ranking.plans and asked.trainer and (other := _other_trainer(asked)):
        changes = {f"Leave the trainer unpinned: {other.job.stack.framework} fits.": other} | changes
    changes |= {nearby_text(asked.request(), ranking, each): each for each in ranking.nearby}
    offers = [offer(text, asked, best, other) for text, other in changes.items()]
    return offers + [Offer(for_page(fix, "plan")) for fix in ranking.fixes if fix not in changes]


def _versus(question: Question, chosen: Plan) -> Versus | None:
    if question.versus is None:
        return None
    try:
        other = _held(question.search(), question.versus)
    except (InputError, NoAnswerError) as error:
        return Versus(f"The other layout cannot run here. {worded(error, 'plan')}")
    return side_by_side(chosen, other, _facts(question, chosen), _facts(question, other))


def _in_full(job: Job) -> dict[str, Any]:
    stack = job.stack.model_dump(include=set(STACK_KEYS), exclude_none=True)
    return flattened({"recipe": recipe_of(job).to_dict(), **stack})


def plan(question: Question) -> Answer:
    ranking = _ranking(question.search())
    plans = words.shown_plans(ranking)
    chosen, remark = _choose(question, plans)
    if chosen not in plans:
        plans.append(chosen)
    job, estimate = chosen.job, chosen.estimate
    verdicts = [each.estimate.memory.verdict if question.is_decided else "no verdict" for each in plans]
    remark += _UNDECIDED * (not question.is_decided)
    notes = (*ranking.notes, *estimate.notes, *_run(question, chosen)[1])
    return Answer(
        title=f"{job.model.name} on {words.cluster_text(job)}",
        subtitle=words.work_text(job),
        verdict=verdicts[plans.index(chosen)],
        brief=words.brief_text(estimate),
        facts=_facts(question, chosen),
        why=remark + _why(ranking, chosen),
        is_blocked=bool(ranking.fixes) or (question.is_decided and not estimate.fits),
        offers=_offers(question.search()),
        searched=words.searched_text(ranking) + _pinned(question),
        ranking=words.ranking_table(plans),
        key=key_of([each.job for each in plans]),
        pins=[pins_of(each.job) | question.added_numerics(each.job.recipe.stated()) for each in plans],
        verdicts=verdicts,
        pick=plans.index(chosen) + 1,
        job=job,
        recipe=_in_full(job),
        tokens=question.terms.tokens,
        charts={
            "breakdown": breakdown_chart(estimate),
            "memory": memory_chart(estimate.memory),
            "ranks": ranks_chart(job),
        },
        nearest=[link for link in words.nearest_links(estimate) if link.safe],
        notes=[for_page(note, "plan") for note in notes],
        versus=_versus(question, chosen),
    )
