"""meshplan plan"""

import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from meshplan.catalog.hardware import chip_of
from meshplan.cli import options
from meshplan.cli.job_flags import (
    ClusterFlags,
    LayoutFlags,
    RunFlags,
    StackFlags,
    WorkloadFlags,
    with_flag_groups,
)
from meshplan.cli.options import (
    CLUSTER,
    amount_of,
    cluster_of,
    items_of,
    profile_of,
    required,
    text_option,
    workload_of,
)
from meshplan.cli.output import ForceFlag, JsonFlag, ReportOption, print_json, save_json, say, warn
from meshplan.cli.recipe_flags import RecipeFlags
from meshplan.cli.show import print_ranking, print_scaling
from meshplan.errors import InputError, NoAnswerError
from meshplan.files import check_writable, write_text
from meshplan.formatting import plain, seconds, significant
from meshplan.readers.documents import read_document
from meshplan.readers.models import load_model
from meshplan.search.describe import layout_text
from meshplan.search.rank import search
from meshplan.search.request import PlanRequest
from meshplan.search.scaling import MAX_CLUSTERS, RunTerms, ScalingRow, scaling_table, smallest_for_deadline
from meshplan.search.trees import trainers_for
from meshplan.search.winner import can_build, fastest, is_exportable
from meshplan.spec.job import Job
from meshplan.spec.model import Model
from meshplan.spec.profile import Profile
from meshplan.trainers.registry import trainer_named

Several = list[str] | None


def _chip_counts(values: Several) -> list[str]:
    """Two powers of two such as 256,512 are a list; 4,000 and 16,384 are numbers."""
    counts = []
    for value in values or []:
        grouped = re.fullmatch(r"([0-9]{1,3}),([0-9]{3})", value.strip())
        if grouped and not all(int(part).bit_count() == 1 and part[0] != "0" for part in grouped.groups()):
            if grouped[2][0] != "0" and int(grouped[1] + grouped[2]) % 512:
                raise InputError(
                    f"--chips {value} could be one number or two. Leave out the comma, or give --chips twice."
                )
            counts.append(value)
        else:
            counts += items_of([value])
    return counts


@with_flag_groups
def command(
    model: options.ModelArgument,
    *,
    hardware: Annotated[
        Several,
        text_option("--hardware", "NAME", "A chip or a file; several (h100,b200) to compare.", CLUSTER),
    ] = None,
    chips: Annotated[
        Several, text_option("--chips", "N", "Number of chips; several (256,512,1024) to compare.", CLUSTER)
    ] = None,
    cluster: ClusterFlags,
    profile: options.ProfileOption = None,
    work: WorkloadFlags,
    run: RunFlags,
    days: Annotated[
        str | None,
        text_option("--days", "DAYS", "A deadline: find the smallest cluster that meets it.", CLUSTER),
    ] = None,
    trainer: options.TrainersOption = None,
    stack: StackFlags,
    recipe: RecipeFlags,
    pins: LayoutFlags,
    top: Annotated[str, typer.Option("--top", metavar="N", help="How many layouts to show.")] = "5",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the winner as a JSON job.")
    ] = None,
    export: Annotated[
        Path | None, typer.Option("--export", metavar="DIR", help="Write the winner's launch files.")
    ] = None,
    report: ReportOption = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Rank the ways to spread a model over a cluster. A layout flag pins that key."""
    check_writable(filter(None, (output, report)), force=force)
    terms, measured = run.terms(), profile_of(profile)
    if days and terms is None:
        raise InputError("--days needs the length of the run. Add --tokens.")
    shape = _model_of(model)
    options.require_setting(hardware, chips or days, work.seq_len, work.batch or work.batch_tokens)
    common: dict[str, Any] = {
        "model": shape,
        "workload": workload_of(**vars(work)),
        "trainers": tuple(items_of(trainer)),
        "layout": pins.keys(),
        "stack": stack.keys(),
        "recipe": recipe.keys(),
        "top": top,
    }
    names = items_of(hardware) or [required("--hardware", None, "h100")]
    counts = _chip_counts(chips) or [
        cluster.slices or "1" if days else required("--chips", None, "512, or --days 30")
    ]
    if len(names) * len(counts) > MAX_CLUSTERS:
        raise InputError(
            f"That is {len(names) * len(counts)} clusters. Compare at most {MAX_CLUSTERS} at once."
        )
    requests = [
        PlanRequest.parse(common | {"cluster": cluster_of(name, number, **cluster.keys())})
        for name in names
        for number in counts
    ]
    if len(requests) == 1 and not days:
        winner = _rank(requests[0], measured, terms, report, force, as_json)
    else:
        deadline = amount_of("--days", days) if days else None
        if deadline and terms and not chips:
            rows = [smallest_for_deadline(request, deadline, terms, measured) for request in requests]
        else:
            rows = scaling_table(requests, measured, terms)
        winner = _compare(requests[0], rows, deadline, report, force, as_json)
    if output:
        save_json(output, winner.to_dict(), force=force)
        warn(f"Wrote {output}.")
    if export:
        from meshplan.handoff.export import export_files, write_export

        files = export_files(_launchable(winner, requests[0], measured))
        warn(
            f"Wrote {', '.join(map(str, write_export(files, export, force=force)))}. "
            "See the top of launch.sh."
        )


def _model_of(name: str) -> Model:
    try:
        return load_model(name)
    except InputError:
        if name.lower().endswith(options.SCRIPT_SUFFIXES):
            raise InputError(
                f"{name} is a launch script, not a model. Give it to `meshplan check`."
            ) from None
        if os.path.isfile(name) and _is_job(Path(name)):
            raise InputError(f"{name} is a job, not a model. Give it to `meshplan estimate`.") from None
        raise


def _is_job(path: Path) -> bool:
    try:
        data = read_document(path)
    except InputError:
        return False
    return isinstance(data, dict) and {"model", "cluster"} <= data.keys()


def _launchable(winner: Job, request: PlanRequest, profile: Profile | None) -> Job:
    """The winner, or else the best plan of a trainer that can build the model. The user is told of that."""
    if is_exportable(winner) or request.trainers:
        return winner
    request, seq_len = request.model_copy(update={"cluster": winner.cluster}), request.workload.seq_len
    usual = [
        *trainers_for(request)[0],
        *([] if winner.stack.framework == "maxtext" else [trainer_named("accelerate")]),
    ]
    able = [
        each
        for each in usual
        if can_build(each.name, request.model, seq_len)
        and not each.unsupported(request.model, chip_of(winner.cluster), request.workload)
    ]
    if not (
        able
        and (
            plan := fastest(
                request.model_copy(update={"trainers": tuple(each.name for each in able)}), profile
            )
        )
    ):
        return winner
    warn(
        f"The winner cannot be exported, as {winner.stack.framework} cannot build this model. The "
        "files are for the "
        f"best plan that can: {plan.job.stack.framework} {layout_text(plan.job)}, at "
        f"{seconds(plan.estimate.step_time_s)} a step."
    )
    return plan.job


def _rank(
    request: PlanRequest,
    profile: Profile | None,
    terms: RunTerms | None,
    report: Path | None,
    force: bool,
    as_json: bool,
) -> Job:
    ranking = search(request, profile)
    run = terms.of(ranking.plans[0]) if terms and ranking.plans else None
    if as_json:
        print_json(plain(ranking) | {"run": run})
    else:
        print_ranking(request, ranking, run)
    if not ranking.plans:
        raise NoAnswerError(f"{ranking.why} What would work: {' '.join(ranking.fixes)}")
    if report:
        from meshplan.charts.plan import plan_report

        write_text(report, plan_report(ranking, run, profile, request=request), force=force)
        warn(f"Wrote {report}.")
    return ranking.plans[0].job


def _compare(
    request: PlanRequest,
    rows: list[ScalingRow],
    days: float | None,
    report: Path | None,
    force: bool,
    as_json: bool,
) -> Job:
    """The winner is the cheapest cluster that meets the deadline, or without one the fastest."""
    if as_json:
        print_json({"clusters": rows})
    else:
        print_scaling(request, rows)
    plans = [row.plan for row in rows if row.plan]
    if not plans:
        raise NoAnswerError(
            "Nothing fits on any of these clusters. Plan for one of them to see the nearest miss."
        )
    if report:
        from meshplan.charts.plan import comparison_report

        write_text(report, comparison_report(rows, days), force=force)
        warn(f"Wrote {report}.")
    if days is None:
        return min(plans, key=lambda plan: plan.estimate.step_time_s).job
    runs = [(row.run, row.plan.job) for row in rows if row.run and row.plan]
    in_time = [(run, job) for run, job in runs if run.days <= days]
    if not in_time:
        raise NoAnswerError(
            f"No cluster finishes in {days:g} days: "
            f"the quickest takes {significant(min(r.days for r, _ in runs))}. "
            "Allow more days, or a larger batch, which spreads over more chips."
        )
    run, job = min(in_time, key=lambda each: each[0].cost)
    if not as_json:
        say(
            f"\nThe cheapest that finishes in {days:g} days{', at these prices,' * run.price_assumed} "
            f"is {job.cluster.chips:,} {job.cluster.hardware_name}.",
            style="bold",
        )
    return job
