"""The Why view's tables: the roofline's inputs for each preset and chip, with their sources."""

from dataclasses import dataclass
from functools import cache

from meshplan.catalog.hardware import hardware_named, hardware_names
from meshplan.catalog.models import model_named, model_names, model_source
from meshplan.roofline import memory, symbols
from meshplan.roofline.expression import Scope
from meshplan.roofline.inputs import figures_of, shape_of
from meshplan.roofline.notation import quantity
from meshplan.roofline.sustained import FACTORS, factor_source
from meshplan.spec.hardware import Provenance

_MODEL_COLUMNS = (
    symbols.D,
    symbols.F,
    symbols.L,
    symbols.E,
    symbols.K,
    symbols.ACTIVE_WIDTH,
    symbols.SPARSITY,
)
_CATALOGUE_FIGURES = {
    symbols.C_SPEC: "bf16_flops",
    symbols.W_SPEC: "scale_up_bandwidth",
    symbols.W_OUT_SPEC: "scale_out_bandwidth",
    symbols.G: "scale_up_domain",
    symbols.HBM: "hbm_bytes",
}


@dataclass(frozen=True)
class Cell:
    value: float
    text: str
    source: Provenance | None = None


@dataclass(frozen=True)
class Row:
    name: str
    cells: dict[str, Cell]
    url: str | None = None


def _model_row(name: str) -> Row:
    model = model_named(name)
    scope = Scope(shape_of(model).values)
    cells = {
        each.key: Cell(scope[each], quantity(scope[each], each.unit))
        for each in (*_MODEL_COLUMNS, memory.PARAMS)
    }
    cells["counted"] = Cell(model.params, quantity(model.params, ""))
    return Row(name, cells, (model_source(model) or {}).get("url"))


def _hardware_row(name: str) -> Row:
    chip = hardware_named(name)
    scope = Scope(figures_of(chip) | {"sustained": False})
    cited = {"bf16_flops": chip.sources.get("fp16_flops"), **chip.sources}
    cells = {
        each.key: Cell(scope[each], quantity(scope[each], each.unit), cited.get(figure))
        for each, figure in _CATALOGUE_FIGURES.items()
    }
    for key in FACTORS:
        cells[key] = Cell(scope.given[key], quantity(scope.given[key], "share"), factor_source(chip, key))
    cells["alpha"] = Cell(scope[symbols.ALPHA], quantity(scope[symbols.ALPHA], ""))
    return Row(name, cells)


@cache
def model_rows() -> list[Row]:
    return [_model_row(name) for name in model_names()]


@cache
def hardware_rows() -> list[Row]:
    return [_hardware_row(name) for name in hardware_names()]


def tables() -> dict[str, list[Row]]:
    return {"models": model_rows(), "hardware": hardware_rows()}
