"""A job: one model on one cluster, with its batch, layout and software."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from meshplan.spec.base import ANY_CASE, Amount, Count, Value, Whole
from meshplan.spec.cluster import Cluster
from meshplan.spec.model import Model
from meshplan.spec.precision import Precision
from meshplan.spec.recipe import Recipe
from meshplan.spec.stages import FIXED_VPP
from meshplan.spec.validity import check_layout, check_recipe, implied_recompute

__all__ = ["Job", "Precision"]

Recompute = Literal["none", "selective", "full"]
Schedule = Literal["gpipe", "1f1b", "interleaved", "zero-bubble", "zbv", "dualpipe"]
Framework = Literal[
    "megatron", "torchtitan", "fsdp", "deepspeed", "nanotron", "maxtext", "transformers", "other"
]
AttentionKernel = Literal["naive", "flash1", "flash2", "flash3"]

Degree = Annotated[Count, Field(le=2**20)]
CURRENT_YEAR = 2026
_FULLY_SHARDED = ("torchtitan", "fsdp", "maxtext")


class Workload(Value):
    seq_len: Annotated[Count, Field(le=2**24)]
    global_batch: Annotated[Count, Field(le=2**24)]  # sequences per optimizer step
    precision: Annotated[Precision, ANY_CASE] = "bf16"
    # The mean length of the packed documents, which are masked from one another.
    document_len: Annotated[Count, Field(le=2**24)] | None = None

    @model_validator(mode="after")
    def _documents_fit(self) -> Self:
        if self.document_len and self.document_len > self.seq_len:
            raise ValueError(
                f"document_len is {self.document_len}, but a sequence has {self.seq_len} tokens. Lower it."
            )
        return self

    @property
    def tokens(self) -> int:
        return self.seq_len * self.global_batch


class Layout(Value):
    """How a job is spread. Inside a `Job`, omitted keys get the defaults of docs/reference.md."""

    dp: Degree = 1
    tp: Degree = 1
    cp: Degree = 1
    pp: Annotated[Count, Field(le=1024)] = 1
    ep: Degree = 1
    etp: Degree = 1
    zero: Annotated[Whole, Field(ge=0, le=3)] = 1
    shard: Degree = 1  # how many data-parallel ranks share one copy of the sharded state
    sp: bool = False
    vpp: Annotated[Count, Field(le=1024)] = 1
    micro_batch: Degree = 1
    recompute: Annotated[Recompute, ANY_CASE] = "none"
    schedule: Annotated[Schedule, ANY_CASE] = "1f1b"
    # Layers that the first and last pipeline chunks give up to make room for the embedding and the loss.
    first_stage_less: Annotated[Whole, Field(ge=-1024, le=1024)] = 0
    last_stage_less: Annotated[Whole, Field(ge=-1024, le=1024)] = 0


class Stack(Value):
    framework: Annotated[Framework, ANY_CASE] = "megatron"
    year: Annotated[Count, Field(ge=2017, le=2100)] = CURRENT_YEAR
    attention: Annotated[AttentionKernel, ANY_CASE] | None = None  # None: the best of the chip and year
    compile: bool = False
    tp_overlap: bool = False
    dp_overlap: bool = True
    bf16_gradients: bool = False  # another way to say recipe.gradients: bf16


class Measured(Value):
    step_time_s: Annotated[Amount, Field(ge=1e-9, le=1e9)] | None = None
    peak_memory_gib: Annotated[Amount, Field(ge=1e-9, le=1e15)] | None = None
    memory_kind: Literal["allocated", "reserved", "device"] | None = None
    oom: bool | None = None


class Source(Value):
    key: str = "own"
    url: str | None = None
    as_published: str | None = None
    inferred: tuple[str, ...] = ()
    note: str | None = None
    sweep: str | None = None
    project: str | None = None  # the team behind it, which may have several sources
    trust: Literal["high", "medium", "low"] | None = None
    also_gib: dict[str, float] | None = None  # other readings of its memory, by kind
    unmodelled: tuple[str, ...] | None = None  # features of the run that a job cannot describe
    compiled: bool | None = None  # its memory is a compiler's figure, and it never ran
    recipe_url: str | None = None
    corrected: str | None = None  # what was changed from the published row, and why

    def __hash__(self) -> int:
        return hash((self.key, self.url, self.as_published))


def _id_kind(value: Any) -> str:
    return "<number>" if type(value) is int else "<text>"


class Job(Value):
    """`measured` and `source` never influence an estimate."""

    version: Literal[1] = 1
    id: (
        Annotated[Annotated[int, Tag("<number>")] | Annotated[str, Tag("<text>")], Discriminator(_id_kind)]
        | None
    ) = None
    model: Model
    cluster: Cluster
    workload: Workload
    layout: Layout = Field(default_factory=Layout)
    stack: Stack = Field(default_factory=Stack)
    recipe: Recipe = Field(default_factory=Recipe)
    measured: Measured | None = None
    source: Source | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        given = self.layout.model_fields_set
        defaults = {key: value for key, value in self._layout_defaults().items() if key not in given}
        self.__dict__["layout"] = self.layout.model_copy(update=defaults)
        if self.stack.framework == "maxtext" and "compile" not in self.stack.model_fields_set:
            self.__dict__["stack"] = self.stack.model_copy(update={"compile": True})
        check_layout(self)
        check_recipe(self.recipe, self.model, self.workload, self.layout, self.stack)
        return self

    def _usual_zero(self) -> int:
        if self.stack.framework == "transformers":  # it shards only through another library
            offloads_state = set(self.recipe.offload or ()) - {"activations"}
            return 3 if self.recipe.sharded_by or offloads_state else 0
        return 3 if self.stack.framework in _FULLY_SHARDED else 1

    def _layout_defaults(self) -> dict[str, Any]:
        layout, given, layers = self.layout, self.layout.model_fields_set, self.model.layers
        dp = layout.dp if "dp" in given else max(self.cluster.chips // (layout.tp * layout.cp * layout.pp), 1)
        vpp = layout.vpp
        if "vpp" not in given and layout.pp > 1:
            usual = FIXED_VPP | {"interleaved": min(max(layers // layout.pp, 1), 4)}
            vpp = usual.get(layout.schedule, 1)
        chunks, layers_off = layout.pp * vpp, (0, 0)
        if layout.pp > 1 and (
            layers % chunks or self.model.mtp_layers or self.stack.framework == "torchtitan"
        ):
            # Multi-token prediction adds a layer and a head to the last chunk.
            wanted = [(0, 3), (1, 2), (1, 1)] if self.model.mtp_layers else [(1, 1)]
            layers_off = next(
                (ends for ends in wanted if (layers + sum(ends)) // chunks >= ends[1]), layers_off
            )
        return {
            "dp": dp,
            "shard": dp,
            "zero": self._usual_zero(),
            "recompute": implied_recompute(self.recipe) or "none",
            "sp": layout.tp > 1,
            "vpp": vpp,
            "schedule": "interleaved" if vpp > 1 else "1f1b",
            "first_stage_less": layers_off[0],
            "last_stage_less": layers_off[1],
        }

    @property
    def microbatches(self) -> int:
        """Microbatches that each data-parallel rank runs in a step."""
        return self.workload.global_batch // (self.layout.dp * self.layout.micro_batch)
