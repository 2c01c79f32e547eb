"""The cost model's operators against measured kernels: python benchmarks/kernels.py [WHEEL].

The measurements are the tables in NVIDIA's aiconfigurator-core wheel (Apache-2.0). Without a path, pip
downloads it under .cache/, where pyarrow is also installed if it is missing. docs/kernels.md has the method.
"""

import argparse
import importlib.util
import io
import subprocess
import sys
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from meshplan.catalog.constants import constants, fitted_values
from meshplan.cost.arrays import Column, stack
from meshplan.cost.attention import attention_seconds
from meshplan.cost.collectives import all_gather_route, all_to_all_route, forwarding_route, span_of
from meshplan.cost.dimensions import dimensions_of
from meshplan.cost.kernels import TILE, GemmTimer, memory_rate
from meshplan.cost.operations import Attention, Gemm, Passes
from meshplan.cost.table import Constants, Jobs
from meshplan.spec.columns import Array
from meshplan.spec.job import Job
from meshplan.spec.model import Model
from meshplan.trainers.table import table_of

CACHE = Path(__file__).resolve().parents[1] / ".cache" / "kernels"
RELEASE = "0.12.0"
FOLDERS = {
    "a100-80gb": "a100_sxm",
    "h100": "h100_sxm",
    "h200": "h200_sxm",
    "b200": "b200_sxm",
    "b300": "b300_sxm",
    "gb200": "gb200",
    "gb300": "gb300",
    "l40s": "l40s",
    "rtx-pro-6000": "rtx_pro_6000_server",
}
NVLINK_CHIPS = list(FOLDERS)[:7]  # the constants are fitted on these; the others are only scored
FEWEST_TOKENS = 256
SMALL_MODEL = {"layers": 1, "hidden": 1024, "ffn": 4096, "heads": 8, "vocab": 1024}
BURST = {"gpu_sustained": 100.0}  # too short for the power limit to bind
# What the tables time along with an operator, and the cost model prices apart. Fitted, and not shipped.
EXTRAS = {
    "fp8_cast_passes": 2.0,
    "fp8_cast_start": 1e-5,
    "nvfp4_cast_passes": 2.0,
    "nvfp4_cast_start": 5e-6,
    "sort_passes": 4.0,
    "sort_start": 2e-5,
    "cache_passes": 2.0,
}

Rows = dict[str, Array]


@dataclass(frozen=True)
class Table:
    name: str
    seconds: Array
    shapes: list[Array]  # rows that agree in all of these are left out together
    predict: Callable[[Constants], Column]


def where(rows: Rows, keep: Array) -> Rows:
    return {name: column[keep] for name, column in rows.items()}


def read(wheel: zipfile.ZipFile, chip: str, pattern: str, **equal: object) -> Rows:
    """The rows with these values in the last table whose path fits. Empty if there are none."""
    from pyarrow import parquet  # type: ignore[import-not-found, import-untyped, unused-ignore]

    paths = [each for each in wheel.namelist() if fnmatch(each, f"*/{FOLDERS[chip]}/{pattern}_perf.parquet")]
    if not paths:
        return {}
    table = parquet.ParquetFile(io.BytesIO(wheel.read(max(paths)))).read(use_threads=False)
    rows = {name: table[name].to_numpy() for name in table.column_names}
    for name, value in equal.items():
        rows = where(rows, rows[name] == value)
    return rows if len(rows["op_name"]) else {}


def jobs_on(chip: str, precision: str = "bf16", chips: int = 8, attention: str = "flash3") -> Jobs:
    job = {
        "model": SMALL_MODEL,
        "cluster": {"hardware": chip, "chips": chips},
        "workload": {"seq_len": 1024, "global_batch": chips, "precision": precision},
        "stack": {"framework": "megatron", "attention": attention},
    }
    return table_of([Job.parse(job)])


def matmuls(wheel: zipfile.ZipFile, chip: str) -> Iterator[Table]:
    for precision, dtype in {"bf16": "bfloat16", "fp8": "fp8", "nvfp4": "nvfp4"}.items():
        if rows := read(wheel, chip, "gemm/trtllm/*/gemm", gemm_dtype=dtype):
            tokens, narrowest = rows["m"], np.minimum(rows["n"], rows["k"])
            rows = where(rows, (tokens >= FEWEST_TOKENS) & (tokens & (tokens - 1) == 0) & (narrowest >= 256))
            yield _matmul_table(chip, precision, rows)


def _matmul_table(chip: str, precision: str, rows: Rows) -> Table:
    jobs, low = jobs_on(chip, precision), precision != "bf16"
    gemm = Gemm(Passes(), rows["m"] * 1.0, rows["n"] * 1.0, rows["k"] * 1.0, quantised=low)

    def predict(k: Constants) -> Column:
        one_pass = 2 * gemm.rows * gemm.depth / memory_rate(jobs, k)
        cast = k[f"{precision}_cast_start"] + k[f"{precision}_cast_passes"] * one_pass if low else 0.0
        return GemmTimer(jobs, k).seconds(gemm) + cast

    return Table(f"{chip} {precision}", rows["latency"] / 1e3, [rows["n"], rows["k"]], predict)


def expert_layers(wheel: zipfile.ZipFile, chip: str) -> Iterator[Table]:
    rows = read(wheel, chip, "moe/trtllm/1.3.0rc20/moe", moe_dtype="bfloat16", distribution="balanced")
    if not rows:
        return
    rows["each"] = rows["num_tokens"] * rows["topk"] / rows["num_experts"]
    rows["width"] = rows["inter_size"] / rows["moe_tp_size"]
    rows["groups"] = rows["num_experts"] / rows["moe_ep_size"]
    gated = np.array(["nongated" not in source for source in rows["kernel_source"]])
    rows = where(
        rows, gated & (rows["each"] >= FEWEST_TOKENS) & (rows["width"] >= 256) & (rows["groups"] > 1)
    )
    jobs, hidden, width = jobs_on(chip), rows["hidden_size"], rows["width"]
    ragged = (width % TILE > 0) | (hidden % TILE > 0)
    up = Gemm(Passes(), rows["each"], 2 * width, hidden, rows["groups"], ragged=ragged)
    down = replace(up, columns=hidden, depth=width)
    routed_bytes = 2 * rows["each"] * rows["groups"] * (hidden + width)

    def predict(k: Constants) -> Column:
        timer, sort = GemmTimer(jobs, k), k["sort_passes"] * routed_bytes / memory_rate(jobs, k)
        return timer.seconds(up) + timer.seconds(down) + sort + k["sort_start"]

    yield Table(chip, rows["latency"] / 1e3, [hidden, width], predict)


def _mixer_table(name: str, jobs: Jobs, rows: Rows, models: list[dict[str, object]], lengths: Array) -> Table:
    """`rows["queries"]` counts tokens × the heads that `models` gives to softmax attention, or one."""
    keys = [f"{model} {length}" for model, length in zip(models, lengths, strict=True)]
    _, first, index = np.unique(keys, return_index=True, return_inverse=True)
    mixings = [dimensions_of(Model.parse(SMALL_MODEL | models[i]), int(lengths[i])).mixing for i in first]
    jobs = replace(jobs, seq_len=1.0 * lengths, model=replace(jobs.model, mixing=stack(mixings, index)))
    work = Attention(Passes(forward=1.0), rows["queries"], 0.0)

    def predict(k: Constants) -> Column:
        cached = k["cache_passes"] * rows.get("cache_bytes", 0.0) / memory_rate(jobs, k)
        return attention_seconds(jobs, k, work).forward + cached

    return Table(name, rows["latency"] / 1e3, [index], predict)


def attention(wheel: zipfile.ZipFile, chip: str) -> Iterator[Table]:
    pattern = "attention/vllm/*/context_attention"
    rows = read(wheel, chip, pattern, attn_dtype="bfloat16", kv_cache_dtype="bfloat16")
    rows["queries"] = 1.0 * rows["batch_size"] * rows["isl"] * rows["num_heads"]
    rows["cache_bytes"] = (
        4.0 * rows["batch_size"] * rows["isl"] * rows["num_key_value_heads"] * rows["head_dim"]
    )
    rows.setdefault("window_size", 0 * rows["isl"])
    usual = (rows["isl"] >= 1024) & (rows["batch_size"] <= 16) & (rows["num_heads"] >= 4)
    rows = where(rows, usual & (rows["head_dim"] <= 256))
    models = [
        {"head_dim": int(width), "window": int(window) or None}
        for width, window in zip(rows["head_dim"], rows["window_size"], strict=True)
    ]
    jobs = jobs_on(chip, attention="flash2" if chip in ("a100-80gb", "l40s", "rtx-pro-6000") else "flash3")
    yield _mixer_table(chip, jobs, rows, models, rows["isl"])


def delta_nets(wheel: zipfile.ZipFile, chip: str) -> Iterator[Table]:
    rows = read(wheel, chip, "linear_attention/trtllm/*/gdn", kernel_source="chunk_gated_delta_rule")
    if not rows:
        return
    rows["queries"] = 1.0 * rows["batch_size"] * rows["seq_len"]
    rows = where(rows, (rows["seq_len"] >= 1024) & (rows["batch_size"] <= 16) & (rows["num_v_heads"] >= 8))
    names = {
        "heads": "num_v_heads",
        "head_dim": "head_v_dim",
        "key_heads": "num_k_heads",
        "key_dim": "head_k_dim",
    }
    models: list[dict[str, object]] = [
        {"mixers": "L", "linear_attention": {key: int(rows[name][row]) for key, name in names.items()}}
        for row in range(len(rows["queries"]))
    ]
    yield _mixer_table(chip, jobs_on(chip), rows, models, rows["seq_len"])


def collectives(wheel: zipfile.ZipFile, chip: str) -> Iterator[Table]:
    rows = read(wheel, chip, "comm/nccl/*/nccl", nccl_dtype="half")
    rows = where(rows, 2 * rows["message_size"] >= 2**22)
    machine, size, kind = jobs_on(chip).machine, 2.0 * rows["message_size"], rows["op_name"]
    span = span_of(machine, 1.0 * rows["num_gpus"], 1.0)

    def predict(k: Constants) -> Column:
        gather = all_gather_route(machine, k, span).time(size) * np.where(kind == "all_reduce", 2, 1)
        return np.where(kind == "alltoall", all_to_all_route(machine, k, span).time(size), gather)

    yield Table(chip, rows["latency"] / 1e3, [size, rows["num_gpus"]], predict)


def deepep(wheel: zipfile.ZipFile, chip: str) -> Iterator[Table]:
    """The combine, as it moves 16 bits; these dispatches move 8. Only H100's table spans nodes."""
    if chip != "h100":
        return
    rows = read(wheel, chip, "comm/sglang/0.5.6*/wideep_deepep_normal", dispatch_sms=20)
    rows = where(rows, (rows["num_token"] >= FEWEST_TOKENS) & (rows["num_token"] <= 16384))
    machine, copies = jobs_on(chip, chips=64).machine, 1.0 * rows["num_topk"]
    span, size = (
        span_of(machine, 8.0 * rows["node_num"], 1.0),
        2 * rows["num_token"] * rows["hidden_size"] * copies,
    )
    seconds = rows["combine_transmit_us"] / 1e6
    yield Table(chip, seconds, [size], lambda k: forwarding_route(machine, k, span, copies).time(size))


# Each operator's tables, and the constants that give its shape.
OPERATORS = {
    "matmuls": (
        matmuls,
        "matmul_start matmul_ramp idle_wave_share "
        "fp8_cast_passes fp8_cast_start nvfp4_cast_passes nvfp4_cast_start",
    ),
    "expert layers": (expert_layers, "grouped_ramp ragged_efficiency sort_passes sort_start"),
    "attention": (
        attention,
        "softmax_width attention_edge attention_idle_waves attention_start cache_passes",
    ),
    "gated DeltaNet": (delta_nets, "scan_step"),
    "NCCL": (collectives, "collective_latency hop_latency all_to_all_inside"),
    "DeepEP": (deepep, ""),
}


def halves(table: Table) -> Array:
    """For each row 0 or 1, the half that its shape falls in."""
    index = np.unique(np.column_stack(table.shapes), axis=0, return_inverse=True)[1].ravel()
    return np.asarray(np.random.default_rng(0).permutation(index.max() + 1)[index] % 2)


def log_errors(table: Table, k: Constants, seen: Array) -> tuple[Array, float]:
    """Those that are left by the table's level, and that level: measured speed over predicted."""
    errors = np.log(table.predict(k) / table.seconds)
    level = np.median(errors[seen])
    return errors - level, float(np.exp(level))


def fit(tables: list[Table], names: list[str], k: Constants, half: int) -> Constants:
    """On one half of the shapes. Tables weigh alike, and outliers count for little."""
    seen = [halves(table) == half for table in tables]

    def residuals(logs: Array) -> Array:
        trial = {**k, **dict(zip(names, np.exp(logs), strict=True))}
        errors = [log_errors(table, trial, rows)[0][rows] for table, rows in zip(tables, seen, strict=True)]
        return np.concatenate([each / (each**2 + 0.05**2) ** 0.25 / np.sqrt(each.size) for each in errors])

    known = constants()
    ranges = [(known[name].low, known[name].high) if name in known else (1e-9, 1e3) for name in names]
    start = np.log([k[name] for name in names])
    logs = least_squares(residuals, start, bounds=np.log(ranges).T, ftol=1e-4).x if names else []
    return {**k, **dict(zip(names, np.exp(logs), strict=True))}


def left_out_errors(table: Table, fits: Sequence[Constants]) -> Array:
    side = halves(table)
    logs = [log_errors(table, k, side == half)[0][side != half] for half, k in enumerate(fits)]
    return np.asarray(np.abs(np.expm1(np.concatenate(logs))))


def report(operator: str, tables: list[Table], names: list[str]) -> None:
    """Every shape is scored once, by the constants and the level that the other half gives."""
    fitted = [table for table in tables if table.name.split()[0] in NVLINK_CHIPS]
    priors = fitted_values() | {name: each.prior for name, each in constants().items()} | EXTRAS | BURST
    fits = [fit(fitted, names, priors, half) for half in (0, 1)]
    shipped = [fitted_values() | {name: each[name] for name in EXTRAS} | BURST for each in fits]
    print(f"\n{operator}, with the constants that each half gives")
    for name in names:
        print(f"  {name:24}{fits[0][name]:10.3g}{fits[1][name]:10.3g}")
    print(f"  {'':20}{'rows':>7}{'median':>8}{'p90':>6}{'level':>7}{'median as shipped':>19}")
    for table in tables:
        errors = left_out_errors(table, fits)
        median, worst = np.quantile(errors, [0.5, 0.9])
        level, now = log_errors(table, fits[0], halves(table) == 0)[1], left_out_errors(table, shipped)
        print(f"  {table.name:20}{errors.size:7}{median:8.1%}{worst:6.0%}{level:7.2f}{np.median(now):19.1%}")


def pip(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", nargs="?", type=Path, help=f"aiconfigurator-core {RELEASE}")
    path, name = parser.parse_args().wheel, f"aiconfigurator_core-{RELEASE}-*.whl"
    if path and not zipfile.is_zipfile(path):
        parser.error(f"{path} is not a wheel. Leave it out to download one.")
    sys.path.append(str(CACHE / "packages"))
    if not importlib.util.find_spec("pyarrow"):
        pip("install", "--target", CACHE / "packages", "pyarrow")
        sys.path_importer_cache.clear()
    if not path and not any(CACHE.glob(name)):
        pip("download", "--no-deps", "--only-binary=:all:", "-d", CACHE, f"aiconfigurator-core=={RELEASE}")
    with zipfile.ZipFile(path or next(CACHE.glob(name))) as wheel:
        for operator, (tables_of, names) in OPERATORS.items():
            report(operator, [table for chip in FOLDERS for table in tables_of(wheel, chip)], names.split())


if __name__ == "__main__":
    main()
