"""One trainer's legal options at each step of the search. `sweep.py` describes the steps."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from meshplan.catalog.hardware import chip_of
from meshplan.cost.table import Jobs
from meshplan.evidence.memory_odds import Doubts, is_unverified, shipped_odds
from meshplan.search.choices import SCHEDULE_KEYS, Choices
from meshplan.search.columns import Columns, Options, columns_of, cross, keep, size_of
from meshplan.search.request import PlanRequest
from meshplan.search.switches import (
    DENSE_SWITCHES,
    EXPERT_SWITCHES,
    FALLBACK_SWITCHES,
    SEARCHED,
    STATE_SWITCHES,
    VARIANT_KEYS,
    Switches,
)
from meshplan.spec.columns import FULL, RECOMPUTES, SCHEDULES, Array, Layouts, Recipes, decoded, recipe_column
from meshplan.spec.job import Job, Stack
from meshplan.spec.recipe import Recipe
from meshplan.trainers.base import Candidates, Trainer
from meshplan.trainers.presets import recipe_of

_LAYOUT_KEYS = tuple(each.name for each in fields(Layouts))
_RECIPE_KEYS = (*SEARCHED, "recompute_modules", "recompute_layers")
_UNCHOSEN = dict.fromkeys(_LAYOUT_KEYS, 1) | {
    "sp": False,
    "tp_overlap": False,
    "first_stage_less": 0,
    "last_stage_less": 0,
}
# A key that is not yet chosen gets this shape. By broadcasting, so does any rule that reads it, which is how
# `legal` knows to skip that rule.
_OPEN = (1, 1, 1)


@dataclass(frozen=True)
class Space:
    """The layouts of one trainer that share a `Runtime`. ZeRO stages that differ in it get a space each."""

    choices: Choices
    stack: Stack
    zeros: list[int]
    usual: Recipe  # resolved, with the request's pins
    table: Jobs  # with a placeholder layout, which `jobs` replaces
    is_measured: bool  # the user has measured a peak of memory on this trainer
    unmet: list[str] = field(default_factory=list)  # rules that left no row legal, for error messages

    @property
    def request(self) -> PlanRequest:
        return self.choices.request

    @property
    def trainer(self) -> Trainer:
        return self.choices.trainer

    def safe_fullness(self, rows: Columns) -> Array:
        """The largest share of a chip's capacity at which the verdict is still "fits"."""
        uneven = (rows["ep"] > 1) & (self.usual.routing == "learned" and not self.usual.capacity_factor)
        return shipped_odds().safe_fullness(
            Doubts(is_unverified(self.stack, self.request.recipe), uneven, self.is_measured)
        )

    def _filled(self, rows: Columns, shape: tuple[int, ...]) -> tuple[Layouts, Recipes]:
        layout = {key: rows[key] if key in rows else np.full(shape, _UNCHOSEN[key]) for key in _LAYOUT_KEYS}
        recipe = self.table.recipe
        keys = {
            key: rows[key] if key in rows else np.reshape(getattr(recipe, key), shape) for key in _RECIPE_KEYS
        }
        return Layouts(**layout), replace(recipe, **keys)

    def jobs(self, rows: Columns) -> Jobs:
        """The rows as a table for the cost model. Keys that are not yet chosen take default values."""
        layout, recipe = self._filled(rows, ())
        return replace(self.table, layout=layout, recipe=recipe)

    def legal(self, rows: Columns, among: Any = True) -> Array:
        """Which rows pass the trainer's rules. A rule that reads a key not yet chosen is skipped."""
        request, cluster = self.request, self.request.cluster
        jobs = Candidates(
            request.model,
            request.workload,
            chip_of(cluster),
            cluster.chips,
            cluster.slices,
            self.stack,
            *self._filled(rows, _OPEN),
        )
        legal = np.broadcast_to(
            among, np.broadcast_shapes(*{column.shape for column in rows.values()})
        ).copy()
        for holds, need in self.trainer.rules(jobs):
            if np.ndim(holds) < len(_OPEN) and not np.all(holds):
                had_some = legal.any()
                legal &= holds
                if had_some and not legal.any():
                    self.unmet.append(need)
        return legal

    def _kept(self, rows: Columns) -> Columns:
        return keep(rows, self.legal(rows))

    @cached_property
    def switches(self) -> dict[str, list[Any]]:
        """The values to try for each switch, as `coded` numbers, without those that are never legal."""
        offered, found = Switches(self.choices, self.usual), {}
        for key in SEARCHED:
            column = recipe_column(key, offered.values(key))
            legal = self.legal({key: column}) if len(column) > 1 else np.ones(1, dtype=bool)
            found[key] = (column[legal] if legal.any() else column).tolist()
        return found

    @cached_property
    def dense(self) -> Columns:
        """The legal meshes of the layers outside the experts."""
        rows = cross(self.choices.dense_meshes(), **{key: self.switches[key] for key in DENSE_SWITCHES})
        usual, exchange = self.table.recipe.cp_exchange, rows["cp_exchange"]
        rows = keep(rows, (rows["cp"] > 1) | (exchange == self.switches["cp_exchange"][0]))
        return self._kept(rows | {"cp_exchange": np.where(rows["cp"] > 1, rows["cp_exchange"], usual)})

    @cached_property
    def experts(self) -> Columns:
        return self._kept(
            cross(self.choices.expert_meshes(), **{key: self.switches[key] for key in EXPERT_SWITCHES})
        )

    def sharding_group(self, rows: Columns) -> Array:
        """One number for each pp, tp and cp. Rows that share it have the same ways to shard."""
        chips = self.request.cluster.chips + 1
        return np.asarray((rows["pp"] * chips + rows["tp"]) * chips + rows["cp"])

    @cached_property
    def shardings(self) -> Options:
        pairs = np.unique(np.column_stack([self.dense["tp"], self.dense["cp"]]), axis=0)
        rows = cross({"tp": pairs[:, 0], "cp": pairs[:, 1]}, pp=self.choices.pipelines())
        rows["dp"], spare = np.divmod(self.request.cluster.chips, rows["tp"] * rows["cp"] * rows["pp"])
        rows = self.choices.shardings(keep(rows, spare == 0), self.zeros)
        rows = cross(rows, **{key: self.switches[key] for key in STATE_SWITCHES})
        if self.request.recipe.reduce_each_microbatch is None:
            # It means nothing where gradients are not sharded.
            key = "reduce_each_microbatch"
            matters = (rows["zero"] >= 2) & (rows["pp"] == 1)
            rows = keep(rows | {key: rows[key] & matters}, matters | (rows[key] == self.switches[key][0]))
        chosen = {key: column for key, column in rows.items() if key not in ("tp", "cp", "pp")}
        return Options.of(chosen, self.sharding_group(rows))

    def with_fallbacks(self, rows: Columns) -> Columns:
        """Give each row the first legal value of each of FALLBACK_SWITCHES, and drop illegal rows."""
        for key in FALLBACK_SWITCHES:
            *preferred, last = self.switches[key]
            column = np.full(size_of(rows), last)
            for value in preferred[::-1]:
                column = np.where(self.legal(rows | {key: np.array(value)}), value, column)
            rows = rows | {key: column}
        return self._kept(rows)

    @cached_property
    def variants(self) -> Columns:
        return self._kept(
            columns_of(Switches(self.choices, self.usual).variants(self.switches), VARIANT_KEYS)
        )

    def joined_to_variants(self, rows: Columns, variants: Columns) -> tuple[Columns, Array]:
        """Rows combined with layer variants by broadcasting, and a mask of the legal combinations."""
        rows, stage_layers = rows | variants, self.request.model.layers / rows["pp"]
        share = rows.pop("recompute_share")
        recomputed_layers = np.round(share * stage_layers).astype(int) if share.any() else np.array(0)
        rows["recompute_layers"] = recomputed_layers + (self.request.recipe.recompute_layers or 0)
        distinct = (share == 0) | ((recomputed_layers > 0) & (recomputed_layers < stage_layers))
        overlaps = (rows["ep"] > 1) | (rows["ep_overlap"] == self.switches["ep_overlap"][0])
        wanted = distinct & overlaps
        if self.table.runtime.eager_modules and self.request.recipe.offload is None:
            # Offload activations only with full recomputation, as published runs do. Offloading all of them
            # would take most of a host's memory.
            is_pinned = self.choices.pinned("recompute")
            offloads = self.jobs(rows).recipe.has("offload", "activations")
            wanted = wanted & (is_pinned | ~offloads | (rows["recompute"] == FULL))
        return rows, self.legal(rows, wanted)

    @cached_property
    def schedules(self) -> Options:
        listed = [(pp, *each) for pp in self.choices.pipelines() for each in self.choices.schedules(pp)]
        rows = dict(zip(("pp", *SCHEDULE_KEYS), np.array(listed, dtype=int).reshape(-1, 5).T, strict=True))
        rows = self._kept(rows)
        return Options.of({key: rows[key] for key in SCHEDULE_KEYS}, rows["pp"])

    def keys(self, row: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """A row as the keys of a layout, with tp_overlap, and the keys of a recipe."""
        named = {"recompute": RECOMPUTES[row["recompute"]], "schedule": SCHEDULES[row["schedule"]]}
        recipe = dict(self.usual) | {key: decoded(key, row[key]) for key in _RECIPE_KEYS}
        return {key: row[key] for key in _LAYOUT_KEYS} | named, recipe

    def job(self, row: dict[str, Any]) -> Job:
        """The row as a job, whose recipe states only the pinned keys and those that are not the usual."""
        request, (layout, priced) = self.request, self.keys(row)
        parts = {
            "model": request.model,
            "cluster": request.cluster,
            "workload": request.workload,
            "layout": layout,
        }
        parts["stack"] = self.stack.model_copy(update={"tp_overlap": layout.pop("tp_overlap")})
        own = request.recipe.stated()
        while True:  # stating one key can change what is usual for another
            job = Job.parse(parts | {"recipe": own})
            unusual = {
                key: priced[key]
                for key, value in recipe_of(job)
                if (value or None) != (priced[key] or None) and key not in own
            }
            if not unusual:
                return job
            own |= unusual
