"""The flags for what a launch file leaves open, and the choice between reading a job and a launch."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from meshplan.cli import options
from meshplan.cli.options import cluster_keys, count_of, given, text_option
from meshplan.errors import InputError, shown
from meshplan.handoff.launch import Launch, read_launch
from meshplan.launch_files.config_format import Given
from meshplan.readers.documents import read_document
from meshplan.readers.jobs import read_job
from meshplan.readers.models import load_model
from meshplan.readers.text import SCRIPT_SUFFIXES
from meshplan.spec.job import Job

Text = str | None
_SCRIPT = "What a launch file leaves open"


def _variables(pairs: list[str] | None) -> dict[str, str]:
    variables: dict[str, str] = {}
    for pair in pairs or []:
        name, equals, value = pair.partition("=")
        if not (equals and re.fullmatch(r"\w+", name, re.ASCII)) or name in variables:
            raise InputError(f"--set {shown(pair)}: give each variable once, as in --set NNODES=4.")
        variables[name] = value
    return variables


def _number(flag: str, text: Text) -> int | None:
    return None if text is None else count_of(flag, text)


@dataclass(frozen=True)
class LaunchFlags:
    variables: Annotated[
        list[str] | None,
        text_option("--set", "NAME=VALUE", "A variable of the script; 1 is its first argument.", _SCRIPT),
    ] = None
    model: Annotated[
        Text, text_option("--model", "MODEL", "A preset, a config.json or a Hugging Face id.", _SCRIPT)
    ] = None
    vocab: Annotated[Text, text_option("--vocab", "N", "Tokens in the vocabulary.", _SCRIPT)] = None
    micro_batch: Annotated[Text, text_option("--micro-batch", "N", "Sequences in a microbatch.", _SCRIPT)] = (
        None
    )
    recompute: Annotated[Text, text_option("--recompute", "KIND", "none, selective or full.", _SCRIPT)] = None
    seq_len: options.SeqLenOption = None
    batch: options.BatchOption = None
    precision: options.PrecisionOption = None
    document_len: options.DocumentLenOption = None

    def known(self, hardware: Text, chips: Text, cluster: dict[str, Any]) -> Given:
        """`cluster` holds further keys of `Cluster`."""
        return Given(
            model=None if self.model is None else load_model(self.model),
            vocab=_number("--vocab", self.vocab),
            cluster=cluster_keys(hardware, chips) | cluster,
            seq_len=_number("--seq-len", self.seq_len),
            batch=_number("--batch", self.batch),
            micro_batch=_number("--micro-batch", self.micro_batch),
            precision=self.precision,
            recompute=self.recompute,
            document_len=_number("--document-len", self.document_len),
            variables=_variables(self.variables),
        )


def holds_job(path: Path) -> bool:
    """Whether the file is a job, and not a launch. A pipe can be read only once, and is taken for a job."""
    suffix = path.suffix.lower()
    if str(path) == "-" or suffix in (".jsonl", ".ndjson") or path.is_fifo():
        return True
    try:
        data = None if suffix in SCRIPT_SUFFIXES else read_document(path)
    except InputError:
        return False
    first = data[0] if isinstance(data, list) and data else data
    return isinstance(first, dict) and bool(first.keys() & {"cluster", "workload"})


def job_or_launch(path: Path, known: Given) -> Job | Launch:
    """Read either kind of file. For a job, each flag overrides a key, as in `meshplan estimate`."""
    if not holds_job(path):
        return read_launch(path, known)
    if known.model or known.vocab or known.variables:
        raise InputError(
            f"--model, --vocab and --set are for launch files, and {path} is a job. Edit the job."
        )
    parts = {
        "cluster": known.cluster,
        "workload": given(
            seq_len=known.seq_len,
            global_batch=known.batch,
            precision=known.precision,
            document_len=known.document_len,
        ),
        "layout": given(micro_batch=known.micro_batch, recompute=known.recompute),
        "recipe": known.recipe,
    }
    return read_job(path, parts)
