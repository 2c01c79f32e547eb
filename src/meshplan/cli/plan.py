"""meshplan plan"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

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
    chip_counts,
    cluster_of,
    count_of,
    items_of,
    profile_of,
    required,
    text_option,
    workload_of,
)
from meshplan.cli.output import ForceFlag, JsonFlag, ReportOption, print_json, save_json, say, warn
from meshplan.cli.recipe_flags import RecipeFlags
from meshplan.cli.show import print_ranking
from meshplan.errors import InputError, NoAnswerError
from meshplan.files import check_writable, write_text
from meshplan.formatting import plain
from meshplan.readers.documents import read_document
from meshplan.readers.jobs import request_from
from meshplan.readers.models import load_model
from meshplan.readers.text import SCRIPT_SUFFIXES
from meshplan.search.rank import search
from meshplan.search.request import PlanRequest, Ranking
from meshplan.search.scaling import MAX_CLUSTERS, RunTerms, scaling_table
from meshplan.search.sizes import spare_chips, without_spares
from meshplan.spec.batch import sequences_between
from meshplan.spec.cluster import Cluster
from meshplan.spec.job import Job
from meshplan.spec.model import Model
from meshplan.spec.profile import Profile

Several = list[str] | None


@with_flag_groups
def command(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL|PHASES", help="A preset, a config.json or a Hugging Face id; or a file of phases."
        ),
    ],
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
        text_option("--days", "DAYS", "A deadline: find the smallest and the cheapest cluster.", CLUSTER),
    ] = None,
    spare_nodes: Annotated[
        str | None, text_option("--spare-nodes", "N", "Nodes to hold back for failures.", CLUSTER)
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
    """Rank the ways to spread a model over a cluster.

    The search chooses the layout and the recipe's switches. Give one as an option to hold it fixed.
    --batch and --batch-tokens also take a range, such as 3Mi..5Mi.
    """
    check_writable(filter(None, (output, report)), force=force)
    measured, trainers = profile_of(profile), items_of(trainer)
    spares = 0 if spare_nodes is None or spare_nodes == "0" else count_of("--spare-nodes", spare_nodes)
    pinned = {"layout": pins.keys(), "stack": stack.keys(), "recipe": recipe.keys()}
    if "phases" in (document := _document(model)):
        from meshplan.cli import plan_phases

        plan_phases.refuse_flags(**vars(work), tokens=run.tokens, days=days, output=output, report=report)
        changes = pinned | {"cluster": cluster.keys() | plan_phases.one_cluster(hardware, chips)}
        phases = plan_phases.phases_of(Path(model), document, changes, trainers)
        plan_phases.plan_run(phases, run, spares, measured, export, force=force, as_json=as_json)
        return

    terms, deadline = run.terms(), amount_of("--days", days) if days else None
    if deadline and terms is None:
        raise InputError("--days needs the length of the run. Add --tokens.")
    shape = _model_of(model)
    options.require_setting(hardware, chips or days, work.seq_len, work.batch or work.batch_tokens)
    least_batch, work = _batch_range(work)
    workload = workload_of(**vars(work)).model_dump(exclude_unset=True)
    common = pinned | {"model": shape, "workload": workload, "trainers": tuple(trainers), "top": top}
    requests = [
        PlanRequest.parse(request_from(common | {"cluster": each}))
        for each in _clusters(hardware, chips, cluster, has_deadline=bool(deadline))
    ]
    if spares:
        warn("The spare nodes are left out of each plan, and counted in its cost.")
        terms = terms and replace(terms, spare_chips=spare_chips(requests, spares))
        requests = [without_spares(request, spares) for request in requests] if chips else requests

    if len(requests) == 1 and not deadline:
        request, ranking = _ranking(requests[0], least_batch, measured, terms)
        winner = _present(request, ranking, measured, terms, report, force, as_json)
    elif least_batch:
        raise InputError(
            "A range of batches is for one cluster. Give one batch, or one cluster and no --days."
        )
    else:
        from meshplan.cli.plan_clusters import compare
        from meshplan.search.deadline import clusters_for_deadline

        deadlines = []
        if deadline and terms and not chips:
            deadlines = [clusters_for_deadline(each, deadline, terms, measured) for each in requests]
        rows = [each.smallest for each in deadlines] or scaling_table(requests, measured, terms)
        winner = compare(requests[0], rows, deadlines, deadline, report, force=force, as_json=as_json)

    if output:
        save_json(output, winner.to_dict(), force=force)
        warn(f"Wrote {output}.")
    if export:
        from meshplan.cli.plan_export import export_winners

        export_winners({export: (winner, requests[0])}, measured, force=force)
    elif not (as_json or output):
        say(
            "\nAdd --export DIR to write the winner's launch files, or -o FILE to save it as a job.",
            style="dim",
        )


def _clusters(hardware: Several, chips: Several, flags: ClusterFlags, *, has_deadline: bool) -> list[Cluster]:
    names = items_of(hardware) or [required("--hardware", None, "h100")]
    # A deadline finds its own counts, so any legal one will do until then.
    placeholder = (flags.slices or "1") if has_deadline else None
    counts = chip_counts(chips) or [required("--chips", placeholder, "512, or --days 30")]
    if (total := len(names) * len(counts)) > MAX_CLUSTERS:
        raise InputError(f"That is {total} clusters. Compare at most {MAX_CLUSTERS} at once.")
    return [cluster_of(name, number, **flags.keys()) for name in names for number in counts]


def _document(name: str) -> dict[str, Any]:
    """The keys of the file that is named, if it is one."""
    try:
        data = read_document(Path(name)) if os.path.isfile(name) else None
    except InputError:
        return {}
    return data if isinstance(data, dict) else {}


def _model_of(name: str) -> Model:
    try:
        return load_model(name)
    except InputError:
        if name.lower().endswith(SCRIPT_SUFFIXES):
            raise InputError(
                f"{name} is a launch script, not a model. Give it to `meshplan check`."
            ) from None
        if {"model", "cluster"} <= _document(name).keys():
            raise InputError(f"{name} is a job, not a model. Give it to `meshplan estimate`.") from None
        raise


def _batch_range(work: WorkloadFlags) -> tuple[int | None, WorkloadFlags]:
    """The least batch of a range, and the flags with its largest. None for a single batch."""
    flag, text = ("--batch", work.batch) if work.batch else ("--batch-tokens", work.batch_tokens or "")
    if ".." not in text or (work.batch and work.batch_tokens):
        return None, work
    low, high = (count_of(flag, end) for end in text.split("..", 1))
    each = 1 if work.batch else count_of("--seq-len", required("--seq-len", work.seq_len, "8192"))
    least, most = sequences_between(low, high, each, f"{flag} {text}")
    return least, replace(work, batch=str(most), batch_tokens=None)


def _ranking(
    request: PlanRequest, least_batch: int | None, profile: Profile | None, terms: RunTerms | None
) -> tuple[PlanRequest, Ranking]:
    if least_batch is None:
        return request, search(request, profile)
    from meshplan.search.batch_range import search_batches

    return search_batches(request, least_batch, profile, terms.tokens if terms else None)


def _present(
    request: PlanRequest,
    ranking: Ranking,
    profile: Profile | None,
    terms: RunTerms | None,
    report: Path | None,
    force: bool,
    as_json: bool,
) -> Job:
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
