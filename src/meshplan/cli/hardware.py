"""`meshplan hardware`: the catalogue of chips."""

from typing import Annotated, Any

import typer

from meshplan.catalog.hardware import hardware_named, hardware_names
from meshplan.cli.output import JsonFlag, console, print_json, say, table
from meshplan.formatting import GIB, significant
from meshplan.readers.hardware import load_hardware
from meshplan.spec.hardware import Hardware

_NAME_HELP = "A chip's name, or a file of your own. Without one, all chips are listed."
_UNITS = {
    "_flops": (1e12, " TFLOP/s"),
    "_bytes": (GIB, " GiB"),
    "_bandwidth": (1e9, " GB/s"),
    "_w": (1, " W"),
}
_CONVENTIONS = "Figures are per chip. FLOP/s are dense, and links count one direction; on a torus, one link."


def command(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help=_NAME_HELP)] = None,
    json: JsonFlag = False,
) -> None:
    """Show a chip's figures, each with its source."""
    if name is None:
        chips = [hardware_named(each) for each in hardware_names()]
        if json:
            print_json({"hardware": [_as_file(chip) for chip in chips]})
        else:
            _print_chips(chips)
        return
    found = load_hardware(name)
    chip = hardware_named(found) if isinstance(found, str) else found
    if json:
        print_json(_as_file(chip))
    else:
        _print_chip(chip)


def _as_file(chip: Hardware) -> dict[str, Any]:
    return {"version": 1} | chip.to_dict()


def figure_text(key: str, value: object, *, unit: bool = True) -> str:
    scale, suffix = next((each for ending, each in _UNITS.items() if key.endswith(ending)), (1, ""))
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    number = significant(value / scale, 4)
    return (number.rstrip("0").rstrip(".") if "." in number and "e" not in number else number) + suffix * unit


def _print_chips(chips: list[Hardware]) -> None:
    columns = {
        "fp8\nTFLOP/s": "fp8_flops",
        "memory\nGiB": "hbm_bytes",
        "memory\nGB/s": "hbm_bandwidth",
        "fabric\nGB/s": "scale_up_bandwidth",
        "fabric\nchips": "scale_up_domain",
        "network\nGB/s": "scale_out_bandwidth",
    }
    rows = table("chip", "fabric", "16-bit\nTFLOP/s", *columns, left=2)
    for chip in chips:
        half = figure_text("bf16_flops", chip.bf16_flops or chip.fp16_flops, unit=False)
        figures = (figure_text(key, getattr(chip, key), unit=False) for key in columns.values())
        rows.add_row(chip.name, chip.fabric, half, *figures)
    console().print(rows)
    fabric = "The fabric is the fast link inside a node, rack or pod; the network joins those."
    say(f"\n{_CONVENTIONS}", fabric, "`meshplan hardware NAME` gives each figure's source.")


def _print_chip(chip: Hardware) -> None:
    urls = list(dict.fromkeys(source.url for source in chip.sources.values() if source.url))
    rows = table("figure", "value", "basis", "source", left=4)
    for key, value in chip:
        if value is None or key in ("name", "vendor", "fabric", "sources"):
            continue
        if source := chip.sources.get(key):
            mark = f"[{urls.index(source.url) + 1}] " if source.url else ""
            rows.add_row(key, figure_text(key, value), source.basis, mark + (source.note or ""))
        else:
            origin = "given without a source" if key in chip.model_fields_set else "the default"
            rows.add_row(key, figure_text(key, value), "estimated", origin)
    console().print(f"{chip.name} ({chip.vendor}), {chip.fabric} fabric\n", rows, f"\n{_CONVENTIONS}")
    for number, url in enumerate(urls, 1):
        print(f"[{number}] {url}")  # unwrapped, so that it can be clicked
