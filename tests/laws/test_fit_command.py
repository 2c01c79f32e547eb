import json
from pathlib import Path

import pytest

from meshplan.readers.laws import load_law

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "losses.csv"
LAW_V1 = {"version": 1, "E": 1.69, "A": 406, "B": 410, "alpha": 0.34, "beta": 0.28}


def test_a_saved_law_gives_budget_the_same_allocation_and_interval(cli, tmp_path):
    fit = cli("fit", EXAMPLE, "-o", tmp_path / "law.json", "--json").json
    assert {"E", "A", "B", "alpha", "beta", "objective"} <= fit.keys()
    assert json.loads((tmp_path / "law.json").read_text())["version"] == 1
    allocation = fit["allocations"][2]
    budget = cli("budget", "--flops", allocation["flops"], "--law", tmp_path / "law.json", "--json").json
    for key in ("params", "tokens", "loss", "params_range", "loss_range"):
        assert budget[key] == pytest.approx(allocation[key])


def test_a_law_can_be_written_by_hand(cli, tmp_path):
    (tmp_path / "law.json").write_text(json.dumps(LAW_V1))
    budget = cli("budget", "--flops", "5.76e23", "--law", tmp_path / "law.json", "--json").json
    assert budget["tokens_per_param"] == pytest.approx(92.43, rel=1e-4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "Upgrade"),
        ({"alpha": -1}, "alpha"),
        ({"alfa": 1}, "Did you mean alpha"),
        ({"resamples": [[1, 2]]}, "resamples"),
        ({"objective": 1}, "meshplan fit"),
    ],
)
def test_a_bad_law_file_is_refused(cli, tmp_path, change, cause):
    (tmp_path / "law.json").write_text(json.dumps(LAW_V1 | change))
    outcome = cli("budget", "--flops", "1e22", "--law", tmp_path / "law.json")
    assert outcome.status == 2
    assert cause in outcome.err


def test_rows_left_out_reach_standard_error_and_stay_text_in_the_report(cli, tmp_path):
    table = tmp_path / "<b>runs.csv"
    table.write_text(EXAMPLE.read_text() + "x,1B,20B,<img src=x>\n")
    outcome = cli("fit", table, "--resamples", "0", "--report", tmp_path / "fit.html")
    assert outcome.status == 0
    assert "line 45: loss is '<img src=x>'" in outcome.err
    page = (tmp_path / "fit.html").read_text(encoding="utf-8")
    assert all(f"<h3>{title}</h3>" in page for title in ("Iso-FLOP curves", "Frontier", "Residuals"))
    assert "<img src=x>" not in page
    assert "<b>runs" not in page


def test_no_file_is_lost(cli, tmp_path):
    table = tmp_path / "runs.csv"
    table.write_text(EXAMPLE.read_text())
    (tmp_path / "law.json").write_text("mine")
    assert cli("fit", table, "-o", tmp_path / "law.json").status == 2
    assert cli("fit", table, "-o", table, "--force").status == 2
    assert (tmp_path / "law.json").read_text() == "mine"
    assert table.read_text() == EXAMPLE.read_text()


@pytest.mark.parametrize(
    ("header", "counts"),
    [
        ("non_embedding_params", "non-embedding"),
        ("params_no_embed", "non-embedding"),
        ("active params", "active"),
    ],
)
def test_a_law_counts_the_parameters_that_its_table_does(cli, tmp_path, header, counts):
    sizes = [(n, d) for n in (1e7, 1e8, 1e9) for d in (1e9, 1e10, 1e11)]
    rows = [f"{n},{d},{1.7 + 400 / n**0.34 + 410 / d**0.28}" for n, d in sizes]
    (tmp_path / "runs.csv").write_text("\n".join([f"{header},tokens,loss", *rows]))
    cli("fit", tmp_path / "runs.csv", "--resamples", 0, "-o", tmp_path / "law.yaml")
    assert load_law(tmp_path / "law.yaml").counts == counts
