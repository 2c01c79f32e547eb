"""The explorer's guided walk: one cluster and batch, looked at in several ways, with any input edited."""

from dataclasses import dataclass
from math import gcd
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from meshplan.catalog.hardware import with_figures
from meshplan.roofline.expression import Scope
from meshplan.roofline.inputs import figures_of
from meshplan.roofline.memory import ACTIVE_PARAMS
from meshplan.roofline.mixed import TP_BEST, TP_OPT, at_fixed_chips
from meshplan.roofline.setting import Axes, Choices, Limit, Share, defaults_for, limits
from meshplan.roofline.vocabulary import Words, words_for
from meshplan.spec.base import Amount, Count, divisors
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Degree
from meshplan.spec.model import Model
from meshplan.spec.quantity import parse_quantity

Size = Annotated[Amount, Field(ge=1, le=2**24)]
Rate = Annotated[Amount, Field(ge=0.001, le=1e6)]

SHAPE_KEYS = ("hidden", "ffn", "layers", "experts", "active_experts", "shared_experts")
# Inputs that are typed in handier units: the symbol's key, and the size of the unit.
UNITS = {
    "peak_tflops": ("peak_flops", 1e12),
    "link_gbyte_s": ("link_bandwidth", 1e9),
    "network_gbyte_s": ("network_bandwidth", 1e9),
    "hbm_gb": ("hbm_bytes", 1e9),
    "array_gb": ("array_bytes", 1e9),
}
_USUAL = {"tp": 8, "pp": 4, "ep": 8}


class Edits(Choices):
    """Whatever is left out follows the model and the hardware."""

    mode: Literal["spec", "sustained"] = "spec"
    tp: Degree | None = None
    alone_axes: Axes | None = None  # what DP or FSDP has of a torus when no other scheme shares it
    members: Annotated[Degree, Field(ge=2)] | None = None
    array_gb: Rate | None = None
    hidden: Annotated[Count, Field(le=2**24)] | None = None
    ffn: Size | None = None
    layers: Annotated[Count, Field(le=4096)] | None = None
    experts: Size | None = None
    active_experts: Size | None = None
    shared_experts: Annotated[float, Field(ge=0, le=2**24), BeforeValidator(parse_quantity)] | None = None
    active_params: Annotated[Amount, Field(ge=1, le=1e15)] | None = None
    peak_tflops: Rate | None = None
    link_gbyte_s: Rate | None = None
    network_gbyte_s: Rate | None = None
    hbm_gb: Rate | None = None
    domain: Degree | None = None
    flops_factor: Share | None = None
    link_factor: Share | None = None
    network_factor: Share | None = None


@dataclass(frozen=True)
class Walk:
    """`scopes` are the ways in which the Why view looks at the same chips and batch:

    - `split`: FSDP × TP at the chosen degree of TP.
    - `best` and `optimum`: the split with least traffic, in powers of two and in real numbers.
    - `all`: every chip in DP or FSDP.
    - `twin`: as `all`, for a dense model with the same FLOPs.
    - `sparse`: as `all`, with the same FLOPs and 16 experts for each active one.
    """

    hardware: Hardware  # as edited
    words: Words
    scopes: dict[str, Scope]
    inputs: dict[str, float]  # each field of `Edits`, as it is used
    most: dict[str, float]  # the upper limits that other inputs set
    clamped: dict[str, str]  # edits that were past a limit, and what was done


def _edited(hardware: Hardware, edits: Edits) -> Hardware:
    links_per_axis = figures_of(hardware)["link_bandwidth"] / hardware.scale_up_bandwidth
    peak = "bf16_flops" if hardware.bf16_flops else "fp16_flops"
    figures = {
        peak: edits.peak_tflops and edits.peak_tflops * 1e12,
        "scale_up_bandwidth": edits.link_gbyte_s and edits.link_gbyte_s * 1e9 / links_per_axis,
        "scale_out_bandwidth": edits.network_gbyte_s and edits.network_gbyte_s * 1e9,
        "hbm_bytes": edits.hbm_gb and edits.hbm_gb * 1e9,
        "scale_up_domain": edits.domain,
    }
    return with_figures(hardware, {name: value for name, value in figures.items() if value})


def _usual_tp(hardware: Hardware, chips: int) -> int:
    return gcd(chips, _USUAL["tp"] if hardware.scale_up_domain >= _USUAL["tp"] else hardware.scale_up_domain)


def walk(model: Model, hardware: Hardware, chips: int, batch_tokens: int, edits: Edits) -> Walk:
    """Inputs limit each other, so a change to one may clamp another. `clamped` says when."""
    hardware = _edited(hardware, edits)
    given = {
        key: value
        for key in Edits.model_fields
        if key != "mode" and (value := getattr(edits, key)) is not None
    }
    values = defaults_for(model, hardware) | _USUAL | {"tp": _usual_tp(hardware, chips)}
    values |= {"alone_axes": hardware.torus_axes or 1, "batch_tokens": batch_tokens}
    if any(key in given for key in SHAPE_KEYS):
        del values["active_params"]  # the formula takes over from the model's own count
    values |= {key: value for key, value in given.items() if key not in UNITS}
    if edits.array_gb:
        values["array_bytes"] = edits.array_gb * UNITS["array_gb"][1]
    most, clamped = _clamp(values, hardware, chips)
    unused = {"ep"} if values["torus"] else {"dp_axes", "tp_axes", "alone_axes"}
    if values["experts"] == 1:
        unused.add("ep")

    split = Scope(
        {key: float(value) for key, value in values.items()} | {"sustained": edits.mode == "sustained"}
    )
    alone = split.but(dp=float(chips), tp=1.0, dp_axes=float(values["alone_axes"]))
    inputs = values | {name: values[key] / unit for name, (key, unit) in UNITS.items()}
    inputs["active_params"] = split[ACTIVE_PARAMS]
    return Walk(
        hardware=hardware,
        words=words_for(hardware),
        scopes={
            "split": split,
            "all": alone,
            "twin": alone.but(experts=split.given["active_experts"]),
            "sparse": alone.but(experts=16 * split.given["active_experts"]),
            "best": at_fixed_chips(split, split[TP_BEST]),
            "optimum": at_fixed_chips(split, split[TP_OPT]),
        },
        inputs={key: inputs[key] for key in Edits.model_fields if key in inputs},
        most=most,
        clamped={key: message for key, message in clamped.items() if key in given and key not in unused},
    )


def _clamp(
    values: dict[str, float], hardware: Hardware, chips: int
) -> tuple[dict[str, float], dict[str, str]]:
    most, clamped = {}, {}

    def hold(limit: Limit) -> None:
        most[limit.key] = limit.most
        if values[limit.key] > limit.most + 1e-9:
            clamped[limit.key] = (
                f"{limit.key} is taken as {limit.most:g}, not {values[limit.key]:g}: {limit.reason}."
            )
            values[limit.key] = limit.most

    hold(
        Limit(
            "tp",
            max(each for each in divisors(chips) if each <= values["tp"]),
            f"it must divide {chips:,} chips",
        )
    )
    most["tp"], values["dp"] = chips, chips // values["tp"]
    for limit in limits(values, hardware):
        hold(limit)
    axes = hardware.torus_axes or 1
    hold(Limit("alone_axes", axes, f"the torus has {axes} axes in all"))
    return most, clamped
