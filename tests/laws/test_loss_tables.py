import io
import json
import zipfile
from contextlib import suppress

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshplan.errors import InputError
from meshplan.readers.losses import parse_losses

ROWS = [(125e6, 2.5e9, 3.125), (1.3e9, 26e9, 2.5)]
RECORDS = [{"params": n, "tokens": d, "loss": loss} for n, d, loss in ROWS]
CLEAN = "params,tokens,loss\n125000000,2500000000,3.125\n1300000000,26000000000,2.5\n"


def parse(content, **columns):
    return parse_losses(content.encode() if isinstance(content, str) else content, "runs", columns)


def values(table):
    return [pytest.approx((run.params, run.tokens, run.loss)) for run in table.runs]


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "title and blanks": 'Sweep 3, final loss\n\n,,\n"LOSS", Tokens ,N\n3.125,2.5B,125M\n\n2.5,26B,1.3B\n,,\n',
    "german": "sep=;\nParams;Tokens;Loss\n125.000.000;2,5E+09;3,125\n1,300 Mrd;26 000 000 000;2,5\n",
    "grouped": 'n_params,D,val_loss\n"125,000,000",2_500_000_000,3.125\n1.3 billion,2.6×10¹⁰,2.5\n',
    "units": 'Model size (M),tokens_b,final loss\n125,2.5,3.125\n"1,300",26,2.5\n',
    "flops": "Model Size,Training FLOP,loss\n125M,1.875e18,3.125\n1.3B,2.028e20,2.5\n",
    "flop units": "numParams,Compute (PFLOPs),L\n125M,1875,3.125\n1.3B,202800,2.5\n",
    "no size": "tokens,C,loss\n2.5B,1.875e18,3.125\n26B,2.028e20,2.5\n",
    "labels": "model,size,N,D,loss\nsmall,S,125M,2.5B,3.125\nlarge,L,1.3B,26B,2.5\n",
    "json lines": "\n".join(map(json.dumps, RECORDS)),
    "fenced json lines": "```json\n" + "\n".join(map(json.dumps, RECORDS)),
    "json list": json.dumps(RECORDS, indent=2),
    "json object": json.dumps({"runs": RECORDS}),
    "nested": "\n".join(
        json.dumps({"config": {"n_params": n}, "summary": {"train/tokens": d, "eval/loss": loss}})
        for n, d, loss in ROWS
    ),
    "wandb table": json.dumps({"columns": ["params", "tokens", "loss"], "data": ROWS}),
    "wandb runs": '"Name","State","batch_size","model.num_parameters","train/total_tokens","tokens/s",'
    '"tokens_per_step","loss_scale","eval/loss","eval/loss__MIN"\n'
    '"a","finished","8","125000000","2500000000","9000","4096","1","3.125","3"\n'
    '"b","finished","8","1300000000","26000000000","900","4096","1","2.5","2"\n',
    "xlsx": workbook(
        Notes=[["Read me"]], Runs=[["Sweep"], [], [None, "N", "D", "Loss"], *([None, *r] for r in ROWS)]
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_runs_however_they_were_saved(name):
    table = parse(SAME[name])
    assert values(table) == ROWS
    assert len(table.skipped) == name.startswith("fenced")


def test_unusable_rows_are_listed_by_line():
    text = (
        "name,state,params,tokens,loss\n\n"
        "a,finished,125M,2.5B,3.125\n"
        "b,finished,1B,20B,NaN\n"
        "c,finished,1B,,2.6\n"
        "d,crashed,1B,20B,4.0\n"
        "e,finished,1B,20B,2,6\n"
        "f,finished,-1B,20B,2.6\n"
        "Total,,5B,90B,15\n"
        "g,finished,1.3B,26B,2.5\n"
    )
    table = parse(text)
    assert values(table) == ROWS
    assert [run.line for run in table.runs] == [3, 10]
    causes = ["not a number", "tokens is empty", "crashed", "6 cells", "outside", "summary"]
    assert [row.line for row in table.skipped] == [4, 5, 6, 7, 8, 9]
    assert all(cause in row.reason for cause, row in zip(causes, table.skipped, strict=True))


def test_bad_json_lines_are_listed_and_the_rest_read():
    table = parse("\n".join([json.dumps(RECORDS[0]), '{"params": 1', "", "[1]", json.dumps(RECORDS[1])]))
    assert values(table) == ROWS
    assert [row.line for row in table.skipped] == [2, 4]


@pytest.mark.parametrize("row", ['"a,1B,20B,2.6', 'a,1B,20B,"2.6'])
def test_an_open_quote_does_not_lose_rows_silently(row):
    table = parse(f"name,params,tokens,loss\nz,125M,2.5B,3.125\n{row}\nb,2B,40B,2.4\nc,3B,60B,2.3\n")
    assert "up to 5" in table.skipped[0].reason


def test_flags_name_columns_and_settle_ambiguity():
    text = "weights,seen,train_loss,val_loss\n125M,2.5B,3,3.125\n1.3B,26B,2,2.5\n"
    table = parse(text, params="Weights", tokens="seen", loss="val_loss")
    assert values(table) == ROWS
    assert table.columns == {"params": "weights", "tokens": "seen", "loss": "val_loss"}


def test_a_blank_unique_cell_means_no_repeats():
    table = parse("N,D,unique tokens (B),loss\n125M,2.5B,1,3.1\n1.3B,26B,,2.5\n")
    assert [run.unique_tokens for run in table.runs] == [1e9, None]


def test_a_second_sheet_of_runs_is_mentioned():
    rows = [["N", "D", "loss"], *ROWS]
    assert "'Old'" in parse(workbook(New=rows, Old=rows[:2])).notes[0]


def unpacks_to(size):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sheet.xml", bytes(size))
    return file.getvalue()


REFUSED = {
    "between 'train_loss' and 'val_loss'.*loss_column": "N,D,train_loss,val_loss\n1B,20B,2.5,2.6\n",
    "params column is ambiguous": "total_params,active_params,D,loss\n8B,1B,20B,2.5\n",
    "Rename all but one": "N,D,loss,loss\n1B,20B,2.5,2.6\n",
    "no column for tokens among 'params', 'steps', 'loss'": "params,steps,loss\n1B,2000,2.5\n",
    "no column for params": "1e9,2e10,2.5\n",
    "too small to count params": "params,tokens,loss\n125,2.5B,3.1\n1300,26B,2.5\n",
    "another unit": "params,tokens,loss\n125M,2500,3.1\n1.3B,26000,2.5\n",
    "line 2.*'1,300M' may have a decimal comma": "N;D;loss\n1,300M;26B;3\n",
    "is empty": " \n\n",
    "damaged Excel workbook": unpacks_to(10),
    "limit of 32 MiB": unpacks_to(33 * 2**20),
    "limit of 20,000 rows": "N,D,loss\n" + "1B,20B,2.5\n" * 20_001,
    "limit of 2,000 columns": "x," * 3000,
    "Save it as CSV": b"\xd0\xcf\x11\xe0rest",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_refusals_name_their_cause(cause):
    with pytest.raises(InputError, match=cause):
        parse(REFUSED[cause])


def test_a_named_column_that_is_absent_gets_a_suggestion():
    with pytest.raises(InputError, match=r"no column 'los'\. Did you mean loss"):
        parse(CLEAN, loss="los")


@given(st.integers(10**6, 10**12), st.sampled_from([(",", "."), (".", ","), (" ", ","), ("'", ".")]))
def test_any_countrys_numbers_read_alike(params, marks):
    group, point = marks
    table = parse(f"N\tD\tloss\n{f'{params:,}'.replace(',', group)}\t1{point}250B\t2{point}125\n")
    assert values(table) == [(params, 1.25e9, 2.125)]


@settings(max_examples=400)
@given(
    st.sampled_from(list(SAME)),
    st.integers(0, 400),
    st.integers(0, 6),
    st.text('\n",;.{}[]:e19-B\t\0²', max_size=6),
)
def test_damaged_files_give_a_table_or_a_message(name, place, cut, insert):
    data = SAME[name].encode() if isinstance(SAME[name], str) else SAME[name]
    place %= len(data)
    with suppress(InputError):
        table = parse(data[:place] + insert.encode() + data[place + cut :])
        assert all(min(run.params, run.tokens, run.loss) > 0 for run in table.runs)


def test_a_markdown_table_keeps_its_marked_rows():
    rows = ["| N | D | loss |", "|:--|--:|---|", "| 1B | 20B | **2.5** |", "| *2B* | `40B` | \\textbf{2.4} |"]
    table = parse_losses("\n".join(rows).encode(), "a.md")
    assert [(run.params, run.tokens, run.loss) for run in table.runs] == [(1e9, 2e10, 2.5), (2e9, 4e10, 2.4)]
    assert table.skipped == ()


def test_bits_a_byte_are_a_loss_and_a_part_of_the_parameters_is_not_the_size():
    table = parse_losses(b"params_value_embeds,params_total,tokens,val_bpb\n1M,1B,20B,0.9\n", "a.csv")
    assert table.columns == {"params": "params_total", "tokens": "tokens", "loss": "val_bpb"}
    assert "is in bits" in table.notes[0]


def test_all_ambiguous_columns_are_asked_about_at_once():
    with pytest.raises(InputError, match=r"params_column HEADER and loss_column HEADER"):
        parse_losses(b"params,active params,tokens,train loss,val loss\n2B,1B,20B,2.5,2.6\n", "a.csv")
