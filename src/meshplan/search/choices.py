"""The values that a search tries for each key of a layout. A pinned key has just its pinned value."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import gcd
from typing import Any

import numpy as np

from meshplan.search.columns import Columns, cross, keep
from meshplan.search.request import PlanRequest
from meshplan.spec.base import Value, divisors
from meshplan.spec.columns import SCHEDULES
from meshplan.spec.stages import FIXED_VPP, chunk_layers
from meshplan.trainers.base import Trainer

MAX_TP, MAX_ETP, MAX_PP, MAX_VPP = 64, 8, 128, 32
MIN_CP_TOKENS = 512  # of a sequence on each context-parallel rank
MAX_MICRO_BATCH, MAX_MICRO_BATCH_TOKENS = 256, 2**18
_SPLITS = ((0, 0), (1, 1), (0, 1), (1, 2))  # layers that the first and the last chunk give up
_SMALLEST_SHARD_GROUP = 8  # chips; a smaller one saves too little memory to be worth trying
FEW = 6  # values of each degree in a sparse search
SCHEDULE_KEYS = ("schedule", "vpp", "first_stage_less", "last_stage_less")


def _few(values: list[int]) -> list[int]:
    """At most FEW of the values, evenly spaced on a log scale, preferring powers of two."""
    if len(values) <= FEW:
        return values
    logs = np.log2(values)
    targets = np.linspace(logs[0], logs[-1], FEW)
    distance = np.abs(logs - targets[:, None]) + 0.5 * (logs % 1 > 0)
    return sorted({values[place] for place in distance.argmin(axis=1)})


@dataclass(frozen=True)
class Choices:
    """The values to try with one trainer. `sparse` tries fewer, for counts that have very many divisors."""

    request: PlanRequest
    trainer: Trainer
    sparse: bool = False
    offloads_state: bool = True  # whether offloading the weights or the optimizer is tried

    def _holder(self, key: str) -> Value:
        return self.request.stack if key == "tp_overlap" else self.request.layout

    def pinned(self, key: str) -> bool:
        return key in self._holder(key).model_fields_set

    def of(self, key: str, usual: Iterable[Any]) -> list[Any]:
        """The user's value of the key, or else the usual ones."""
        return [getattr(self._holder(key), key)] if self.pinned(key) else list(usual)

    def degrees(self, key: str, usual: Iterable[int]) -> list[int]:
        return self.of(key, _few(list(usual)) if self.sparse else usual)

    def shards_only_to_offload(self) -> bool:
        """Whether FSDP or DeepSpeed would serve only to offload, as one chip has nothing to shard."""
        is_asked = self.pinned("zero") or self.request.recipe.sharded_by
        return self.request.cluster.chips == 1 and "sharded_by" in self.trainer.switches and not is_asked

    def pipelines(self) -> list[int]:
        chips, layers = self.request.cluster.chips, self.request.model.layers
        usual = (d for d in divisors(chips) if d <= min(layers, MAX_PP))
        recomputed = self.request.recipe.recompute_layers or 1  # a stage must have that many
        return [pp for pp in self.degrees("pp", usual) if chips % pp == 0 and (recomputed - 1) * pp < layers]

    def dense_meshes(self) -> Columns:
        """Each combination of the keys that set the cost outside the experts, such as tp and cp."""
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
        sizes = [d for d in divisors(batch) if d <= MAX_MICRO_BATCH]
        rows = cross(keep(rows, wanted), micro_batch=self.degrees("micro_batch", sizes))
        size, replica = rows["micro_batch"], rows["cp"] * rows["tp"]
        small_enough = (
            (size == 1) | (size * seq_len <= MAX_MICRO_BATCH_TOKENS * replica) | self.pinned("micro_batch")
        )
        divides = [self.divides_evenly(replica, size, pp) for pp in self.pipelines()]
        return keep(rows, small_enough & np.any(divides, axis=0))

    def divides_evenly(self, replica: Any, micro_batch: Any, pp: int) -> Any:
        """Whether the chips and the batch divide evenly, with `replica` = tp × cp."""
        dp, spare = np.divmod(self.request.cluster.chips // pp, replica)
        even = (spare == 0) & (self.request.workload.global_batch % (np.maximum(dp, 1) * micro_batch) == 0)
        return even & (dp == self.request.layout.dp) if self.pinned("dp") else even

    def expert_meshes(self) -> Columns:
        moe, chips = self.request.model.moe, self.request.cluster.chips
        experts, width = (moe.experts, moe.expert_ffn) if moe else (1, 1)
        etps = self.degrees("etp", (d for d in divisors(gcd(width, chips)) if d <= MAX_TP))
        rows = cross({}, etp=etps, ep=self.degrees("ep", divisors(gcd(experts, chips))))
        ep, etp = rows["ep"], rows["etp"]
        return keep(rows, (experts % ep == 0) & (chips % (ep * etp) == 0) & ((etp == 1) | (moe is not None)))

    def go_together(self, tp: Any, etp: Any) -> Any:
        """Whether a dense mesh and an expert mesh are worth trying together."""
        return (etp <= MAX_ETP) | (etp == tp) | self.pinned("etp")

    def shardings(self, rows: Columns, zeros: list[int]) -> Columns:
        """Each of the rows, which have a pp, tp, cp and dp, with every ZeRO stage and shard group to try."""
        request = self.request
        stages = self.of("zero", self.trainer.zero_stages)
        rows = cross(rows, zero=zeros)
        # A pipeline keeps weights gathered, which makes ZeRO-2 and ZeRO-3 the same.
        same_as_zero_3 = (rows["pp"] > 1) & (rows["zero"] == 2) & (3 in stages)
        nothing_to_shard = rows["dp"] * rows["cp"] * (rows["tp"] if request.model.moe else 1) == 1
        rows = keep(
            rows,
            ~same_as_zero_3
            & (~nothing_to_shard | (rows["zero"] == min(stages)) | (rows["zero"] == max(stages))),
        )
        rows = cross(
            rows, shard=self.of("shard", [0, *self.degrees("shard", divisors(request.cluster.chips))])
        )
        dp, shard = rows["dp"], rows["shard"]  # a shard of 0 stands for all of dp
        wanted = dp % np.maximum(shard, 1) == 0
        if not self.pinned("shard"):
            usual = (
                self.trainer.hybrid_sharding
                & (rows["zero"] >= 2)
                & ((rows["pp"] == 1) | self.trainer.for_tpus)
            )
            large = shard * rows["cp"] * rows["tp"] >= np.minimum(
                _SMALLEST_SHARD_GROUP, request.cluster.chips // rows["pp"]
            )
            wanted &= (shard == 0) | ((usual | ((request.cluster.slices or 1) > 1)) & large & (shard < dp))
        return keep(rows | {"shard": np.where(shard == 0, dp, shard)}, wanted)

    def schedules(self, pp: int) -> list[tuple[int, int, int, int]]:
        """Schedule, vpp, first_stage_less and last_stage_less, for each different way to cut the layers."""
        layers = self.request.model.layers
        firsts = self.of("first_stage_less", [None])
        lasts = self.of("last_stage_less", [None])
        if pp == 1:
            plain = self.of("schedule", ["1f1b"]) + self.of("vpp", [1]) == ["1f1b", 1]
            return [(SCHEDULES.index("1f1b"), 1, 0, 0)] if plain and not firsts[0] and not lasts[0] else []
        splits = [
            (first if firsts[0] is None else firsts[0], last if lasts[0] is None else lasts[0])
            for first, last in _SPLITS + (((0, 3),) if self.request.model.mtp_layers else ())
        ]
        # More chunks are worth trying only where they make the largest chunk smaller.
        by_size = {-(-layers // (pp * vpp)): vpp for vpp in range(MAX_VPP, 1, -1)}
        interleaved_vpps = sorted(
            {*by_size.values(), *(v for v in range(2, MAX_VPP + 1) if (layers + 2) % (pp * v) == 0)}
        )
        found: dict[tuple[str, tuple[int, ...]], tuple[int, int, int, int]] = {}
        for schedule in self.of("schedule", self.trainer.schedules):
            fixed = FIXED_VPP.get(schedule)
            for vpp in self.degrees("vpp", [fixed] if fixed else interleaved_vpps):
                if vpp != (fixed or vpp) or pp * vpp > layers + 3:
                    continue
                for split in splits:
                    counts = tuple(chunk_layers(layers, pp * vpp, *split))
                    if min(counts) >= 0 and pp * vpp <= 2 * layers + 2:
                        found.setdefault((schedule, counts), (SCHEDULES.index(schedule), vpp, *split))
        return list(found.values())
