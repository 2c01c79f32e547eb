"""Flags that several commands share, so that each means one thing."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from meshplan.cli.output import warn
from meshplan.errors import InputError
from meshplan.formatting import count
from meshplan.spec.batch import sequences_in
from meshplan.spec.cluster import Cluster
from meshplan.spec.job import Workload
from meshplan.spec.profile import Profile
from meshplan.spec.quantity import parse_count, parse_quantity

CLUSTER, WORK = "Cluster", "Workload"
_IMPLAUSIBLE_STEP = 2**30  # tokens; published runs stay under a tenth of this


def text_option(flag: str, metavar: str, help: str, panel: str | None = None) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, rich_help_panel=panel, show_default=False)


ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A preset, a config.json, its folder, or a Hugging Face id.")
]
HardwareOption = Annotated[
    str | None, text_option("--hardware", "NAME", "A chip from `meshplan hardware`, or a file.", CLUSTER)
]
ChipsOption = Annotated[str | None, text_option("--chips", "N", "Number of chips.", CLUSTER)]
ChipsPerNodeOption = Annotated[
    str | None, text_option("--chips-per-node", "N", "Chips that share the fast links.", CLUSTER)
]
ScaleOutOption = Annotated[
    str | None, text_option("--scale-out-gbit", "GBIT", "Network speed per chip, in Gbit/s.", CLUSTER)
]
SlicesOption = Annotated[str | None, text_option("--slices", "N", "TPU slices.", CLUSTER)]
HbmOption = Annotated[str | None, text_option("--hbm-gib", "GIB", "Memory per chip.", CLUSTER)]
OverrideOption = Annotated[
    list[str] | None,
    text_option("--override", "FIGURE=VALUE", "Replace a figure of the chip: hbm_bandwidth=2.4T.", CLUSTER),
]
ProfileOption = Annotated[
    Path | None, text_option("--profile", "FILE", "A profile from `meshplan calibrate`.", CLUSTER)
]
SeqLenOption = Annotated[str | None, text_option("--seq-len", "TOKENS", "Tokens in a sequence.", WORK)]
BatchOption = Annotated[str | None, text_option("--batch", "SEQUENCES", "Sequences in a step.", WORK)]
BatchTokensOption = Annotated[
    str | None, text_option("--batch-tokens", "TOKENS", "Tokens in a step, such as 4Mi.", WORK)
]
PrecisionOption = Annotated[
    str | None,
    text_option(
        "--precision", "NAME", "bf16 (the default), fp16, fp8, fp8-block, mxfp8, nvfp4 or fp32.", WORK
    ),
]
DocumentLenOption = Annotated[
    str | None, text_option("--document-len", "TOKENS", "Mean length of packed, masked documents.", WORK)
]
TokensOption = Annotated[
    str | None, text_option("--tokens", "TOKENS", "Tokens in the whole run, such as 15T.", WORK)
]
TrainersOption = Annotated[
    list[str] | None,
    text_option(
        "--trainer",
        "NAME",
        "Search only these, such as megatron, torchtitan, transformers or maxtext.",
        "Software",
    ),
]


def items_of(values: list[str] | None) -> list[str]:
    """Of a flag that may be repeated, or hold a list with commas."""
    return [item.strip() for value in values or [] for item in value.split(",") if item.strip()]


def require_setting(hardware: object, chips: object, seq_len: object, batch: object) -> None:
    """Name all that is missing at once, so that the next try works."""
    flags = {
        "--hardware h100": hardware,
        "--chips 512": chips,
        "--seq-len 8192": seq_len,
        "--batch 512": batch,
    }
    missing = [example for example, value in flags.items() if not value]
    if len(missing) == 1:
        raise InputError(f"{missing[0].split()[0]} is missing. Add it, as in {missing[0]}.")
    if missing:
        *first, last = (example.split()[0] for example in missing)
        raise InputError(f"{', '.join(first)} and {last} are missing. Add them, as in {' '.join(missing)}.")


def required(flag: str, value: str | None, example: str) -> str:
    if value is None:
        raise InputError(f"{flag} is missing. Add it, as in {flag} {example}.")
    return value


def amount_of(flag: str, text: str) -> float:
    """A positive quantity."""
    try:
        value = parse_quantity(text)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None
    if value <= 0:
        raise InputError(f"{flag} is {text}, but it should be above zero.")
    return value


def count_of(flag: str, text: str) -> int:
    """A positive whole quantity. Commas in --chips mean the same in every command."""
    text = _one_cluster(text) if flag == "--chips" else text
    amount_of(flag, text)
    try:
        return parse_count(text)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None


def given(**values: object) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def profile_of(path: Path | None) -> Profile | None:
    if path is None:
        return None
    from meshplan.readers.profiles import read_profile

    return read_profile(path)


def overrides_of(pairs: list[str] | None) -> dict[str, str] | None:
    figures: dict[str, str] = {}
    for pair in pairs or []:
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not equals or name in figures:
            raise InputError(f"--override {pair}: give each figure once, as in hbm_bandwidth=2.4T.")
        figures[name] = value
    return figures or None


def chip_counts(values: list[str] | None) -> list[str]:
    """The counts in --chips. 256,512 is a list and 16,384 a number; what could be either is asked about."""
    counts = []
    for value in values or []:
        groups = items_of([value])
        kinds = list(map(_comma_between, groups, groups[1:]))
        if kinds == ["either"] and ", " not in value:
            fix = "could be one number or two. Leave out the comma, or give --chips twice."
        elif "thousands" in kinds and len(kinds) > 1:
            fix = "has commas both within and between numbers. Write it like 1024,2048."
        else:
            counts += ["".join(groups)] if kinds == ["thousands"] else groups
            continue
        raise InputError(f"--chips {value[:60]} {fix}", field="cluster.chips")
    return counts


def _comma_between(first: str, second: str) -> Literal["list", "thousands", "either"]:
    if not re.fullmatch(r"\d{1,3} \d{3}", f"{first} {second}", re.ASCII):
        return "list"
    if second[0] != "0" and int(first).bit_count() == int(second).bit_count() == 1:
        return "list"
    return "thousands" if second[0] == "0" or int(first + second) % 512 == 0 else "either"


def _one_cluster(value: str) -> str:
    counts = chip_counts([value])
    if len(counts) > 1:
        raise InputError(
            f"--chips {value[:60]} is a list of {len(counts)} clusters, and only `plan` compares several. "
            "Give one number, without a comma.",
            field="cluster.chips",
        )
    return counts[0] if counts else value


def cluster_keys(hardware: str | None, chips: str | None, **details: object) -> dict[str, Any]:
    """The keys of `Cluster` that the flags give. `details` that are None are left out."""
    from meshplan.readers.hardware import load_hardware

    chip = None if hardware is None else load_hardware(hardware)
    return given(hardware=chip, chips=None if chips is None else count_of("--chips", chips), **details)


def cluster_of(hardware: str | None, chips: str | None, **details: object) -> Cluster:
    hardware = required("--hardware", hardware, "h100")
    chips = required("--chips", chips, "512")
    return Cluster.parse(cluster_keys(hardware, chips, **details), at="cluster")


def length_of(seq_len: str) -> int:
    length = count_of("--seq-len", seq_len)
    if seq_len[-1] in "kK" and length % 1000 == 0 and (length // 1000).bit_count() == 1:
        kibi = length // 1000
        warn(f"--seq-len {seq_len} is {length:,} tokens. For {kibi * 1024:,}, write {kibi}Ki.")
    return length


def workload_keys(
    seq_len: str | None,
    batch: str | None,
    batch_tokens: str | None,
    precision: str | None,
    document_len: str | None = None,
) -> dict[str, Any]:
    """The keys of `Workload` that the flags give, and `batch_tokens`."""
    if batch is not None and batch_tokens is not None:
        raise InputError("--batch and --batch-tokens both set the batch. Give one of them.")
    length = None if seq_len is None else length_of(seq_len)
    sequences = None if batch is None else count_of("--batch", batch)
    if sequences and length and sequences >= 2**17 and sequences * length >= _IMPLAUSIBLE_STEP:
        warn(f"--batch is in sequences: a step is {count(sequences * length)} tokens. See --batch-tokens.")
    stated = given(seq_len=length, global_batch=sequences, batch_tokens=batch_tokens)
    return stated | given(precision=precision, document_len=document_len)


def workload_of(
    seq_len: str | None,
    batch: str | None,
    batch_tokens: str | None,
    precision: str | None,
    document_len: str | None = None,
) -> Workload:
    required("--seq-len", seq_len, "8192")
    required("--batch", batch_tokens if batch is None else batch, "512, or --batch-tokens 4Mi")
    keys = workload_keys(seq_len, batch, batch_tokens, precision, document_len)
    if tokens := keys.pop("batch_tokens", None):
        keys["global_batch"] = sequences_in(count_of("--batch-tokens", tokens), keys["seq_len"], tokens)
    return Workload.parse(keys, at="workload")
