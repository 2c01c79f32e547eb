"""The values that a search tries for each key of a layout. A pinned key has just its pinned value."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import gcd
from typing import Any

import numpy as np

from meshplan.search.request import PlanRequest
from meshplan.spec.base import Value, divisors
from meshplan.spec.columns import RECOMPUTES, SCHEDULES, Array
from meshplan.spec.stages import FIXED_VPP, chunk_layers
from meshplan.trainers.base import Trainer

MAX_TP, MAX_ETP, MAX_PP, MAX_VPP = 64, 8, 128, 32
MIN_CP_TOKENS = 512  # of a sequence on each context-parallel rank
MAX_MICRO_BATCH, MAX_MICRO_BATCH_TOKENS = 256, 2**18
_SPLITS = ((0, 0), (1, 1), (0, 1), (1, 2))  # layers that the first and the last chunk give up
_MAX_CROSSED = 3_000_000  # rows, which bounds memory
FEW = 6  # values of each key in a sparse search

Columns = dict[str, Array]


class TooLargeError(Exception):
    """The search must make do with fewer choices."""


def cross(columns: Columns, **more: Iterable[Any]) -> Columns:
    """Each row of `columns` with each value of each further key."""
    for key, values in more.items():
        options = np.array(list(values))
        rows = len(next(iter(columns.values()))) if columns else 1
        if rows * len(options) > _MAX_CROSSED:
            raise TooLargeError
        columns = {name: np.repeat(column, len(options)) for name, column in columns.items()}
        columns[key] = np.tile(options, rows) if len(options) else np.zeros(0, dtype=int)
    return columns


def keep(columns: Columns, mask: Array) -> Columns:
    return {name: column[mask] for name, column in columns.items()}


def _few(values: list[int]) -> list[int]:
    """Values spread evenly in their logarithm from the first to the last, with a liking for powers of two."""
    if len(values) <= FEW:
        return values
    logs = np.log2(values)
    marks = np.linspace(logs[0], logs[-1], FEW)
    distance = np.abs(logs - marks[:, None]) + 0.5 * (logs % 1 > 0)
    return sorted({values[place] for place in distance.argmin(axis=1)})


@dataclass(frozen=True)
class Choices:
    """For a search that would be too large, `coarse` leaves out values that seldom win, and `sparse` thins
    out the degrees as well."""

    request: PlanRequest
    trainer: Trainer
    coarse: bool = False
    sparse: bool = False

    def _holder(self, key: str) -> Value:
        return self.request.stack if key == "tp_overlap" else self.request.layout

    def pinned(self, key: str) -> bool:
        return key in self._holder(key).model_fields_set

    def of(self, key: str, usual: Iterable[Any]) -> list[Any]:
        return [getattr(self._holder(key), key)] if self.pinned(key) else list(usual)

    def degrees(self, key: str, usual: Iterable[int]) -> list[int]:
        return self.of(key, _few(list(usual)) if self.sparse else usual)

    def recomputes(self) -> Array:
        return np.array([RECOMPUTES.index(each) for each in self.of("recompute", self.trainer.recomputes)])

    def pipelines(self) -> list[int]:
        chips, most = self.request.cluster.chips, min(self.request.model.layers, MAX_PP)
        return [pp for pp in self.degrees("pp", (d for d in divisors(chips) if d <= most)) if chips % pp == 0]

    def meshes(self) -> Columns:
        """The keys that decide what a microbatch costs in a layer."""
        model, workload, chips = self.request.model, self.request.workload, self.request.cluster.chips
        seq_len, batch = workload.seq_len, workload.global_batch
        rows = cross(
            {},
            tp=self.degrees("tp", (d for d in divisors(gcd(model.heads, chips)) if d <= MAX_TP)),
            cp=self.degrees(
                "cp", (d for d in divisors(gcd(seq_len, chips)) if d == 1 or seq_len >= d * MIN_CP_TOKENS)
            ),
            sp=self.of("sp", (False, True)),
            tp_overlap=self.of("tp_overlap", {False, self.trainer.tp_overlap}),
        )
        tp, cp = rows["tp"], rows["cp"]
        wanted = (chips % (tp * cp) == 0) & (model.heads % tp == 0) & (seq_len % cp == 0)
        for key in ("sp", "tp_overlap"):  # they mean nothing without tp
            if not self.pinned(key):
                wanted &= (tp > 1) | ~rows[key]
        if self.coarse and not self.pinned("sp"):
            wanted &= (tp == 1) | rows["sp"]
        sizes = [d for d in divisors(batch) if d <= MAX_MICRO_BATCH and not (self.coarse and d & (d - 1))]
        rows = cross(keep(rows, wanted), micro_batch=self.degrees("micro_batch", sizes))
        size = rows["micro_batch"]
        modest = (size == 1) | (size * seq_len <= MAX_MICRO_BATCH_TOKENS * rows["cp"] * rows["tp"])
        return self._with_experts(keep(rows, (batch % size == 0) & (modest | self.pinned("micro_batch"))))

    def _with_experts(self, rows: Columns) -> Columns:
        moe, chips = self.request.model.moe, self.request.cluster.chips
        experts, width = (moe.experts, moe.expert_ffn) if moe else (1, 1)
        etps = self.of("etp", (d for d in divisors(gcd(width, chips)) if d <= MAX_TP))
        rows = cross(rows, etp=etps)
        etp = rows["etp"]
        usual = (etp == 1) | (etp == rows["tp"]) | ((etp <= MAX_ETP) & (not self.coarse))
        rows = keep(rows, (usual | self.pinned("etp")) & ((etp == 1) | (moe is not None)))
        rows = cross(rows, ep=self.degrees("ep", divisors(gcd(experts, chips))))
        return keep(rows, (experts % rows["ep"] == 0) & (chips % (rows["ep"] * rows["etp"]) == 0))

    def shardings(self, rows: Columns, pp: int) -> Columns:
        """Rows that have a dp, each with every way to shard its state."""
        stages = self.trainer.zero_stages
        # A pipeline keeps weights gathered, which makes stages 2 and 3 the same.
        zeros = self.of("zero", (zero for zero in stages if not (pp > 1 and zero == 2 and 3 in stages)))
        rows = cross(rows, zero=zeros)
        alone = rows["dp"] * rows["cp"] * (rows["tp"] if self.request.model.moe else 1) == 1
        rows = keep(rows, ~alone | (rows["zero"] == zeros[0]))
        slices = self.request.cluster.slices or 1
        whole = rows | {"shard": rows["dp"]}
        hybrid = self.trainer.hybrid_sharding and (self.trainer.for_tpus or not (pp > 1 or self.coarse))
        if not (hybrid or self.pinned("shard") or slices > 1):
            return whole
        stage = self.request.cluster.chips // pp
        parts = rows if self.pinned("shard") or slices > 1 else keep(rows, rows["zero"] >= 2)
        shards = np.array(self.degrees("shard", divisors(stage)))[:, None]
        legal = parts["dp"] % shards == 0
        if not self.pinned("shard"):
            legal &= (shards < parts["dp"]) & (shards * parts["cp"] * parts["tp"] >= min(8, stage))
        which, row = np.nonzero(legal)
        parts = keep(parts, row) | {"shard": shards[which, 0]}
        if self.pinned("shard"):
            return parts
        return {key: np.concatenate([whole[key], parts[key]]) for key in whole}

    def schedules(self, pp: int) -> list[tuple[int, int, int, int]]:
        """Schedule, vpp and the two ends' lighter loads, for each different way to cut the layers."""
        layers = self.request.model.layers
        firsts, lasts = self.of("first_stage_less", [None]), self.of("last_stage_less", [None])
        if pp == 1:
            plain = self.of("schedule", ["1f1b"]) + self.of("vpp", [1]) == ["1f1b", 1]
            return [(SCHEDULES.index("1f1b"), 1, 0, 0)] if plain and not firsts[0] and not lasts[0] else []
        splits = [
            (first if firsts[0] is None else firsts[0], last if lasts[0] is None else lasts[0])
            for first, last in _SPLITS[: 2 if self.coarse else None]
            + (((0, 3),) if self.request.model.mtp_layers else ())
        ]
        # More chunks are worth trying only where they make the largest chunk smaller.
        by_size = {-(-layers // (pp * vpp)): vpp for vpp in range(MAX_VPP, 1, -1)}
        looped = sorted(
            {*by_size.values(), *(v for v in range(2, MAX_VPP + 1) if (layers + 2) % (pp * v) == 0)}
        )
        found: dict[tuple[str, tuple[int, ...]], tuple[int, int, int, int]] = {}
        for schedule in self.of("schedule", self.trainer.schedules):
            fixed = FIXED_VPP.get(schedule)
            for vpp in self.degrees("vpp", [fixed] if fixed else looped):
                if vpp != (fixed or vpp) or pp * vpp > layers + 3:
                    continue
                for split in splits:
                    counts = tuple(chunk_layers(layers, pp * vpp, *split))
                    if min(counts) >= 0 and pp * vpp <= 2 * layers + 2:
                        found.setdefault((schedule, counts), (SCHEDULES.index(schedule), vpp, *split))
        return list(found.values())
