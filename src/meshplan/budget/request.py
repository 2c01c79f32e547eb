"""What a user has to spend, and the limits on what to train."""

from typing import Annotated, Any, Self

from pydantic import Discriminator, Field, Tag, model_validator

from meshplan.cost.calendar import Reliability
from meshplan.errors import InputError, Key
from meshplan.spec.base import Amount, Count, Value
from meshplan.spec.cluster import MAX_CHIPS
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Precision
from meshplan.spec.law import Law
from meshplan.spec.recipe import Recipe

_FOR_HARDWARE = (
    "chips",
    "days",
    "price",
    "cluster",
    "seq_len",
    "batch",
    "vocab",
    "precision",
    "document_len",
    "recipe",
    "trainers",
    "reliability",
)


def _kind(value: Any) -> str:
    return "<name>" if isinstance(value, str) else "<object>"


_Name = Annotated[str, Tag("<name>")]


class BudgetRequest(Value):
    """Give `flops`, `days`, `money` or `target_loss`. Money may come with `chips` or with `days`."""

    flops: Annotated[Amount, Field(ge=1e12, le=1e32)] | None = None  # for training: 6 × params × tokens
    days: Annotated[Amount, Field(ge=0.001, le=36_500)] | None = None
    money: Annotated[Amount, Field(le=1e13)] | None = None
    target_loss: Annotated[Amount, Field(le=1e3)] | None = None

    law: Annotated[_Name | Annotated[Law, Tag("<object>")], Discriminator(_kind)] | None = None
    inference_tokens: Annotated[Amount, Field(le=1e20)] | None = None
    unique_tokens: Annotated[Amount, Field(ge=1e6, le=1e20)] | None = None
    max_params: Annotated[Amount, Field(ge=1e6, le=1e16)] | None = None  # all experts count
    moe: bool = False
    experts: Annotated[Count, Field(ge=2, le=1024)] = 64
    top_k: Annotated[Count, Field(le=32)] = 8

    hardware: Annotated[_Name | Annotated[Hardware, Tag("<object>")], Discriminator(_kind)] | None = None
    chips: Annotated[Count, Field(le=MAX_CHIPS)] | None = None
    cluster: dict[str, Any] = Field(default_factory=dict)  # further keys of a job's cluster
    price: Annotated[Amount, Field(ge=1e-6, le=1e6)] | None = None  # of a chip-hour
    reliability: Reliability = Field(default_factory=Reliability)
    seq_len: Annotated[Count, Field(le=2**24)] = 4096
    batch: Annotated[Count, Field(le=2**24)] | None = None  # sequences; None: from the batch laws
    vocab: Annotated[Count, Field(ge=16, le=2**21)] = 131_072
    precision: Precision = "bf16"
    document_len: Annotated[Count, Field(le=2**24)] | None = None
    recipe: Recipe = Field(default_factory=Recipe)
    trainers: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _has_one_budget(self) -> Self:
        given = [key for key in ("flops", "days", "money", "target_loss") if getattr(self, key)]
        if not given and self.hardware and self.chips:
            raise InputError(
                "Chips alone are no budget. Say for how long you have them, as in ", Key("days", "30"), "."
            )
        if not given:
            raise InputError(
                *("No budget is given. Give ", Key("flops", "1e23"), ", ", Key("money", "1M"), ", "),
                *(Key("target_loss", "2.0"), ", or ", Key("days", "30"), " with "),
                *(Key("hardware", "h100"), " and ", Key("chips", "512"), "."),
            )
        if given == ["days", "money"] and self.chips:
            raise InputError("Chips and days already fix the money. Leave out one of the three.")
        if len(given) > 1 and given != ["days", "money"]:
            raise InputError(
                "Both ", Key(given[0]), " and ", Key(given[1]), " set the budget. Give one of them."
            )
        return self

    @model_validator(mode="after")
    def _has_consistent_hardware(self) -> Self:
        if self.hardware and not (self.chips or self.money):
            raise InputError(
                Key("hardware"), " needs a number of chips. Add it, as in ", Key("chips", "512"), "."
            )
        for key in _FOR_HARDWARE:
            if not self.on_hardware and self._changed(key):
                raise InputError(
                    Key(key),
                    " applies only to a run on hardware. Leave it out, or add ",
                    Key("hardware", "h100"),
                    ".",
                )
        if self.recipe.lora:
            raise InputError("A budget is for pre-training, not LoRA. Use `meshplan plan` for a fine-tune.")
        for key in self.cluster.keys() & {"hardware", "chips"}:
            raise InputError(f"cluster.{key} is out of place. Give {key} beside cluster.")
        return self

    @model_validator(mode="after")
    def _has_consistent_experts(self) -> Self:
        for key in ("experts", "top_k"):
            if not self.moe and self._changed(key):
                raise InputError(
                    Key(key), " applies only to a mixture of experts. Turn on ", Key("moe"), " too."
                )
        if self.top_k >= self.experts:
            raise InputError(
                f"A token cannot be routed to {self.top_k} of {self.experts} experts. Choose fewer, as in ",
                Key("top_k", str(max(self.experts // 8, 1))),
                ".",
            )
        return self

    def _changed(self, key: str) -> bool:
        return bool(
            getattr(self, key) != BudgetRequest.model_fields[key].get_default(call_default_factory=True)
        )

    @property
    def on_hardware(self) -> bool:
        return bool(self.hardware or self.money)

    @property
    def expansion(self) -> float:
        """The number of experts over the number that a token is routed to."""
        return self.experts / self.top_k if self.moe else 1
