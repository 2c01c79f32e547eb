"""Find the layout that is closest to a refused one, among those that the trainer can run."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, product
from typing import Any

import numpy as np

from meshplan.errors import InputError
from meshplan.spec.base import divisors
from meshplan.spec.columns import RECOMPUTES, SCHEDULES, Layouts
from meshplan.spec.job import Job
from meshplan.trainers.base import Trainer
from meshplan.trainers.refusal import candidates_of

Edit = dict[str, Any]

_TRIED_DEGREES = 6
_MOST_EDITS = 3
_MOST_VALIDATED = 3000


def _near(values: list[int], value: int) -> list[int]:
    return sorted(values, key=lambda each: (max(each / value, value / each), each))[: _TRIED_DEGREES + 1]


def _edits(job: Job, trainer: Trainer) -> list[list[Edit]]:
    """For each aspect of a layout, its other settings, nearest first."""
    layout, chips = job.layout, job.cluster.chips
    experts = job.model.moe.experts if job.model.moe else 1
    pipelines = [
        {"schedule": schedule, "vpp": vpp}
        for schedule in trainer.schedules
        for vpp in dict.fromkeys((layout.vpp, 2, 1))
    ]
    pipelines.sort(key=lambda edit: edit["vpp"] != layout.vpp)
    aspects: list[list[Edit]] = [
        [{"zero": zero} for zero in sorted(trainer.zero_stages, key=lambda zero: abs(zero - layout.zero))],
        [{"sp": not layout.sp}],
        [{"tp_overlap": False}],
        [{"recompute": "full"}],
        [{"etp": 1}, {"etp": layout.tp}],
        [{"shard": shard} for shard in [layout.dp, *_near(divisors(layout.dp), layout.shard), 1]],
        [{"first_stage_less": less, "last_stage_less": less} for less in (0, 1)],
        pipelines,
        [{"micro_batch": size} for size in (1, 2)],
        [{"ep": ep} for ep in [*_near(divisors(experts), layout.ep), 1]],
        *(
            [{name: size} for size in [*_near(divisors(chips), getattr(layout, name)), 1]]
            for name in ("tp", "cp", "pp")
        ),
    ]
    return aspects


def _applied(job: Job, edit: Edit) -> Edit:
    """The whole layout after an edit, with the settings that follow from it."""
    before = dict(job.layout) | {"tp_overlap": job.stack.tp_overlap}
    after = before | edit
    after["dp"] = max(job.cluster.chips // (after["tp"] * after["cp"] * after["pp"]), 1)
    if "shard" not in edit and (before["shard"] == before["dp"] or after["dp"] % before["shard"]):
        after["shard"] = after["dp"]
    if "etp" not in edit and before["etp"] == before["tp"] > 1:
        after["etp"] = after["tp"]
    if after["pp"] == 1:
        after |= {"vpp": 1, "schedule": "1f1b", "first_stage_less": 0, "last_stage_less": 0}
    if after["tp"] == 1:
        after |= {"sp": False, "tp_overlap": False}
    return after


def _rounds(job: Job, trainer: Trainer) -> Iterator[list[Edit]]:
    """Lists of edits to try: all single changes, then pairs, then triples, then a plain FSDP layout."""
    aspects = _edits(job, trainer)
    for size in range(1, _MOST_EDITS + 1):
        yield [
            {key: value for edit in edits for key, value in edit.items()}
            for chosen in combinations(aspects, size)
            for edits in product(*chosen)
        ]
    plain = {
        "pp": 1,
        "ep": 1,
        "etp": 1,
        "micro_batch": 1,
        "zero": 3,
        "recompute": "full",
        "tp_overlap": False,
    }
    yield [plain | {"tp": tp, "cp": cp} for tp in (job.layout.tp, 1) for cp in (job.layout.cp, 1)]


def nearest_layout(job: Job, trainer: Trainer) -> Job | None:
    """The job with the fewest settings changed that the trainer's rules allow. The batch stays."""
    for edits in _rounds(job, trainer):
        layouts = [_applied(job, edit) for edit in edits]
        columns = {name: [layout[name] for layout in layouts] for name in layouts[0]}
        columns["recompute"] = list(map(RECOMPUTES.index, columns["recompute"]))
        columns["schedule"] = list(map(SCHEDULES.index, columns["schedule"]))
        table = Layouts(**{name: np.array(values) for name, values in columns.items()})
        legal = table.dp * table.tp * table.cp * table.pp == job.cluster.chips
        for holds, _ in trainer.rules(replace(candidates_of(job), layout=table)):
            legal &= holds
        for index in np.flatnonzero(legal)[:_MOST_VALIDATED]:
            layout = layouts[index]
            stack = dict(job.stack) | {"tp_overlap": layout.pop("tp_overlap")}
            try:
                return Job.parse(dict(job) | {"layout": layout, "stack": stack})
            except InputError:
                continue
    return None
