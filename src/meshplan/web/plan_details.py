"""The Plan view's slower parts, which are asked for when they are in sight."""

import json
from dataclasses import replace
from functools import lru_cache
from typing import Any

from meshplan.charts.page import Chart
from meshplan.charts.plan import CLOUD_POINTS, memory_text
from meshplan.charts.search import cloud_chart, nearby_sizes, scaling_chart
from meshplan.charts.timeline import timeline_chart
from meshplan.errors import InputError
from meshplan.estimator.estimate import estimate_job
from meshplan.formatting import plain
from meshplan.search.request import Plan
from meshplan.search.sample import CloudPoint, cloud
from meshplan.search.scaling import scaling_table
from meshplan.spec.base import Value
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile
from meshplan.spec.recipe import SWITCHES
from meshplan.trainers.registry import trainer_of_framework
from meshplan.web.labels import for_page
from meshplan.web.plan_question import Pins, Search, flattened

_NOT_LAUNCHED = (
    "Exports are checked by the trainers’ own parsers, and have not been launched on accelerators."
)


class OneJob(Value):
    job: Job
    profile: Profile | None = None


class JobAmongLayouts(Value):
    job: Job
    search: Search


class ExportQuestion(OneJob):
    to: str | None = None


def _clickable(chart: Chart, effect: str) -> Chart:
    return replace(chart, caption=f"{chart.caption} Click a point to {effect}.")


@lru_cache(maxsize=2)
def _cloud(asked: Search) -> list[CloudPoint]:
    return cloud(asked.request(), asked.profile, CLOUD_POINTS)


def _pins_of_point(point: CloudPoint, asked: Search) -> dict[str, Any]:
    switches = {key: plain(value) for key, value in point.recipe.items() if key in SWITCHES}
    layout = {"trainer": trainer_of_framework(point.framework), **point.layout, "recipe": switches}
    return flattened(layout) | asked.added_numerics(point.recipe)


def every_layout(asked: JobAmongLayouts) -> dict[str, Any]:
    points = _cloud(asked.search.holding(Pins()))
    chosen = Plan(asked.job, estimate_job(asked.job, asked.search.profile))
    pins = [_pins_of_point(point, asked.search) for point in points]
    return {"chart": _clickable(cloud_chart(points, chosen), "pin its layout"), "pins": pins}


def scaling(asked: Search) -> dict[str, Chart]:
    rows = scaling_table(nearby_sizes(asked.request()), asked.profile)
    return {"chart": _clickable(scaling_chart(rows), "plan for that size")}


def timeline(asked: OneJob) -> dict[str, Chart]:
    return {"chart": timeline_chart(asked.job, asked.profile)}


def export(asked: ExportQuestion) -> dict[str, Any]:
    """The job's own file is given even where no trainer's can be."""
    from meshplan.handoff.export import export_files

    estimate = estimate_job(asked.job, asked.profile)
    warning = f"This layout is expected to run out of memory: it {memory_text(estimate.memory)}."
    files, notes = {"job.json": json.dumps(asked.job.to_dict(), indent=2) + "\n"}, list[str]()
    try:
        exported = export_files(asked.job, asked.to, slurm=True)
        caption = f"For {exported.trainer} {exported.version}. {_NOT_LAUNCHED}"
        files, notes = (
            exported.files | files,
            [*(f"Supply {each}" for each in exported.supply), *exported.notes],
        )
    except InputError as error:
        caption = for_page(str(error), "plan")
    return {"caption": caption, "files": files, "notes": notes, "warning": None if estimate.fits else warning}
