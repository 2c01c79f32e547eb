"""What the Plan view asks. A field here is the key `plan.FIELD` of a link."""

from typing import Annotated, Any, Self

from pydantic import Field

from meshplan.search.request import PlanRequest
from meshplan.search.scaling import RunTerms
from meshplan.spec.base import Amount, Count, Value, Whole
from meshplan.spec.cluster import Cluster
from meshplan.spec.job import Job, Layout, Precision, Recompute, Schedule, Stack, Workload
from meshplan.web.problems import blame
from meshplan.web.scene import Scene

ROWS = 8
_CLUSTER_KEYS = ("chips_per_node", "scale_out_gbit_per_chip", "hbm_gib", "slices")


class Pins(Value):
    """A key that is set is held, and the search chooses the rest."""

    trainer: str | None = None
    dp: Count | None = None
    tp: Count | None = None
    cp: Count | None = None
    pp: Count | None = None
    ep: Count | None = None
    etp: Count | None = None
    zero: Whole | None = None
    shard: Count | None = None
    sp: bool | None = None
    vpp: Count | None = None
    micro_batch: Count | None = None
    recompute: Recompute | None = None
    schedule: Schedule | None = None
    first_stage_less: Whole | None = None
    last_stage_less: Whole | None = None
    tp_overlap: bool | None = None


class Search(Pins, Scene):
    precision: Precision = "bf16"
    chips_per_node: Count | None = None
    scale_out_gbit_per_chip: Amount | None = None
    hbm_gib: Amount | None = None
    slices: Count | None = None

    def _given(self, kind: type[Value], keys: Any, **others: object) -> dict[str, Any]:
        """The keys that are set, each checked alone so that a fault is marked at its own field."""
        given = {key: getattr(self, key) for key in keys if getattr(self, key) is not None}
        for key, value in given.items():
            with blame(key):
                kind.parse({key: value, **others})
        return given

    def request(self) -> PlanRequest:
        size = {"hardware": self.hardware, "chips": self.chips}
        return PlanRequest(
            model=self.model,
            cluster=Cluster.parse(size | self._given(Cluster, _CLUSTER_KEYS, **size)),
            workload=Workload(seq_len=self.seq_len, global_batch=self.batch, precision=self.precision),
            trainers=(self.trainer,) if self.trainer else (),
            layout=Layout.parse(self._given(Layout, Layout.model_fields)),
            stack=Stack.parse(self._given(Stack, ["tp_overlap"])),
            top=ROWS,
        )

    def unpinned(self) -> Self:
        return self.model_copy(update=dict.fromkeys(Pins.model_fields))


class Question(Search):
    tokens: Annotated[Amount, Field(ge=1, le=1e20)] = 1e12
    price: Annotated[Amount, Field(ge=1e-6, le=1e6)] | None = None
    pick: Annotated[Count, Field(le=ROWS)] = 1  # the chosen layout's place in the ranking
    versus: Pins | None = None  # a second layout, to set beside it

    def search(self) -> Search:
        """All that decides the ranking, and nothing else."""
        return Search.model_construct(**{key: getattr(self, key) for key in Search.model_fields})

    @property
    def terms(self) -> RunTerms:
        return RunTerms(self.tokens, self.price)


def pins_of(job: Job) -> dict[str, Any]:
    return {"trainer": job.stack.framework, **dict(job.layout), "tp_overlap": job.stack.tp_overlap}
