"""A launch file on the page: the job that it starts, and the advice of `meshplan check`."""

import re
import shlex
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import Field

from meshplan.charts.page import Table
from meshplan.charts.plan import brief_text, cluster_text, memory_text
from meshplan.errors import InputError, shown
from meshplan.formatting import seconds
from meshplan.handoff.check import Check, check_and_fix
from meshplan.handoff.launch import MAX_BYTES, Launch, parse_launch
from meshplan.handoff.training_call import File
from meshplan.launch_files.config_format import Given
from meshplan.spec.base import Count
from meshplan.web.job_state import job_state
from meshplan.web.labels import for_page_with_options
from meshplan.web.scene import Scene
from meshplan.web.uploads import Upload

MOST_FILES = 16


class LaunchQuestion(Scene):
    """The file decides the job. The bar gives the hardware, and whatever else the file leaves open."""

    launch: Upload | None = None
    beside: Annotated[tuple[Upload, ...], Field(max_length=MOST_FILES)] = ()  # files that it names
    variables: Annotated[str, Field(max_length=2000)] = ""
    vocab: Count | None = None


def _variables(text: str) -> dict[str, str]:
    try:
        pairs = [pair.partition("=") for pair in shlex.split(text)]
    except ValueError:  # an open quote
        pairs = [(text, "", "")]
    for name, equals, _ in pairs:
        if not (equals and re.fullmatch(r"\w+", name, re.ASCII)):
            raise InputError(f"{shown(name)} is not a variable. Write them as in NNODES=4 TP=2.")
    return {name: value for name, _, value in pairs}


def _from_the_bar(given: Given, field: str | None, scene: Scene) -> tuple[Given, str] | None:
    """One more input, and the words for it, if the page can supply what a reader asks for."""
    match field:
        case "cluster.chips" if "chips" not in given.cluster:
            return replace(given, cluster={**given.cluster, "chips": scene.chips}), f"{scene.chips:,} chips"
        case "model" if not given.model:
            return replace(given, model=scene.model), f"the model {scene.model.name}"
        case "workload.seq_len" if not given.seq_len:
            return replace(given, seq_len=scene.seq_len), f"sequences of {scene.seq_len:,}"
        case "workload.global_batch" if not given.batch:
            return replace(given, batch=scene.batch), f"a batch of {scene.batch:,}"
        case "layout.micro_batch" if not given.micro_batch:
            return replace(given, micro_batch=1), "a microbatch of 1"
    return None


def read(asked: LaunchQuestion, file: Upload, *, own_hardware: bool = False) -> tuple[Launch, list[str]]:
    """The launch, and what was assumed for it. `own_hardware` prefers the chip that an export names."""
    if len(file.data) > MAX_BYTES:
        raise InputError(f"{file.name} is over the limit of {MAX_BYTES // 1024} KiB for a launch file.")
    beside = {each.name: (each.name, each.text) for each in asked.beside}

    def open_file(path: str) -> File | None:
        return beside.get(PurePath(path.rpartition("\0")[2]).name)

    cluster = {"hardware": asked.hardware, **asked.cluster_changes}
    given = Given(
        cluster={} if own_hardware else cluster, vocab=asked.vocab, variables=_variables(asked.variables)
    )
    assumed: list[str] = []
    while True:
        try:
            return parse_launch(file.text, file.name, given, open_file), assumed
        except InputError as error:
            if error.field == "cluster.hardware" and "hardware" not in given.cluster:
                given = replace(given, cluster={**given.cluster, **cluster})
            elif supplied := _from_the_bar(given, error.field, asked):
                given, assumed = supplied[0], [*assumed, supplied[1]]
            else:
                raise InputError(str(error)) from None


@dataclass(frozen=True)
class Advice:
    headline: str
    changes: Table
    state: dict[str, Any]  # the job that it would become
    files: dict[str, str]  # with the changes made


@dataclass(frozen=True)
class Checked:
    caption: str
    verdict: str | None  # None while something that is not modelled could change it
    brief: str
    warnings: list[str]
    notes: list[str]
    state: dict[str, Any]
    conclusion: str  # where there is no advice
    advice: Advice | None


def _advice(checked: Check, texts: dict[File, str]) -> Advice | None:
    if not (better := checked.better):
        return None
    estimate, gain = better.estimate, better.speedup - 1
    faster = f", {gain:.0%} faster," if checked.estimate.fits and gain >= 0.005 else ""
    headline = f"With the changes below, a step takes {seconds(estimate.step_time_s)}{faster}"

    def cell(value: str | None) -> str:
        return "absent" if value is None else value or "present"

    rows = [(each.option, cell(each.old), cell(each.new)) for each in better.changes]
    return Advice(
        f"{headline} and it {memory_text(estimate.memory)}.",
        Table(("Option", "Now", "Change to"), rows, 3),
        job_state(better.job, undecided=bool(checked.undecided_by)),
        {PurePath(name).name: text for (name, _), text in texts.items()},
    )


def _warnings(checked: Check, assumed: list[str]) -> list[str]:
    warnings = [checked.refusal] if checked.refusal else []
    if assumed:
        warnings.append(f"The file leaves these open, so the page assumes them: {'; '.join(assumed)}.")
    if checked.undecided_by:
        options = ", ".join(checked.undecided_by)
        warnings.append(f"No verdict. Whether it fits depends on these, which are not modelled: {options}.")
    return warnings


def check(asked: LaunchQuestion) -> Checked:
    if asked.launch is None:
        raise InputError("There is no launch file. Drop one on the page.")
    launch, assumed = read(asked, asked.launch)
    checked, texts = check_and_fix(launch, asked.profile)
    job, estimate = checked.job, checked.estimate
    others = ", ".join(option for option in checked.unmodelled if option not in checked.undecided_by)
    described = f"{job.model.name} on {cluster_text(job)}, with {checked.trainer}"
    is_sound = estimate.fits and not checked.refusal
    return Checked(
        caption=f"{asked.launch.name}: {described}. Choose the hardware at the top of the page.",
        verdict=None if checked.undecided_by else estimate.memory.verdict,
        brief=brief_text(estimate),
        warnings=_warnings(checked, assumed),
        notes=[
            *map(for_page_with_options, checked.notes),
            *[f"These options are not modelled, but do not change the verdict: {others}."] * bool(others),
        ],
        state=job_state(job, undecided=bool(checked.undecided_by)),
        conclusion="No change to its options is clearly better."
        if is_sound or checked.undecided_by
        else "No change to its options makes it run. “Unpin all” searches for what would.",
        advice=_advice(checked, texts),
    )
