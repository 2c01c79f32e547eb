"""Flags that several commands share, so that each means one thing."""

from pathlib import Path
from typing import Annotated, Any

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
SCRIPT_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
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
        "Search only these: megatron, torchtitan, deepspeed, accelerate, maxtext.",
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
    if len(missing) > 1:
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
    """A positive whole quantity."""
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


def cluster_of(hardware: str | None, chips: str | None, **details: object) -> Cluster:
    """`details` are further keys of `Cluster`; those that are None are left out."""
    from meshplan.readers.hardware import load_hardware

    chip = load_hardware(required("--hardware", hardware, "h100"))
    number = count_of("--chips", required("--chips", chips, "512"))
    return Cluster.parse(given(hardware=chip, chips=number, **details), at="cluster")


def workload_of(
    seq_len: str | None,
    batch: str | None,
    batch_tokens: str | None,
    precision: str | None,
    document_len: str | None = None,
) -> Workload:
    length = count_of("--seq-len", required("--seq-len", seq_len, "8192"))
    if seq_len and seq_len[-1] in "kK" and length % 1000 == 0 and (length // 1000).bit_count() == 1:
        kibi = length // 1000
        warn(f"--seq-len {seq_len} is {length:,} tokens. For {kibi * 1024:,}, write {kibi}Ki.")
    if batch_tokens is None:
        sequences = count_of("--batch", required("--batch", batch, "512, or --batch-tokens 4Mi"))
        if sequences >= 2**17 and sequences * length >= _IMPLAUSIBLE_STEP:
            warn(
                f"--batch is in sequences: a step is {count(sequences * length)} tokens. See --batch-tokens."
            )
    elif batch is not None:
        raise InputError("--batch and --batch-tokens both set the batch. Give one of them.")
    else:
        tokens = count_of("--batch-tokens", batch_tokens)
        sequences = sequences_in(tokens, length, f"--batch-tokens {batch_tokens}")
    return Workload.parse(
        given(seq_len=length, global_batch=sequences, precision=precision, document_len=document_len),
        at="workload",
    )
