import contextlib
import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshplan.errors import InputError
from meshplan.readers.nccl import bus_factor, links, read_nccl
from meshplan.readers.stream import Text

EXAMPLE = (Path(__file__).resolve().parents[2] / "examples" / "nccl-tests.txt").read_text()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nccl")

    def run(content, name="out.txt", **options):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_nccl(folder / name, **options)

    return run


def output(factor, parts=1, marks="sum -1", wrong=("0", "0"), ranks=range(8), largest=32):
    """A table whose messages take 20 µs plus their bytes on the bus at 100 GB/s."""
    lines = [
        f"# Rank {rank} Group 0 Pid 7 on host{rank // 4} device {rank % 4} [0x1] A GPU" for rank in ranks
    ]
    lines.append("# size count type redop root time algbw busbw #wrong time algbw busbw #wrong")
    for size in (2**power for power in range(8, largest + 1, 2)):
        time = 20 + size * factor / 1e5
        figures = f"{time:.2f} {size / time / 1e3:.2f} {size * factor / time / 1e3:.2f}"
        lines.append(f"{size} {size // 4 // parts} float {marks} {figures} {wrong[0]} {figures} {wrong[1]}")
    return "\n".join(lines) + "\n"


ALL_REDUCE = output(2 * 7 / 8)
UNVERIFIED = output(7 / 8, 8, "none -1", ("N/A", "N/A"))


@pytest.mark.parametrize(
    ("collective", "text"),
    [
        ("all_reduce", ALL_REDUCE),
        ("all_gather", output(7 / 8, 8, "none -1")),
        ("reduce_scatter", output(7 / 8, 8)),
        ("all_to_all", output(7 / 8, 8, "none -1", ("0", "N/A"))),
        ("send_recv", output(1, wrong=("0", "N/A"))),
        ("all_to_all", "+ srun build/alltoall_perf -b 8\n" + UNVERIFIED),
    ],
    ids=range(6),
)
def test_an_unnamed_collective_is_told_by_its_columns_and_fitted(read, collective, text):
    (link,) = links(read(text).tests)
    assert (link.collective, link.chips, link.nodes) == (collective, 8, 2)
    assert (link.latency_s, link.bus_bandwidth) == pytest.approx((20e-6, 100e9), rel=2e-3)


def test_the_example(read):
    reading = read(EXAMPLE)
    reduce, gather = links(reading.tests)
    assert reading.notes == ()
    assert (reduce.latency_s, reduce.bus_bandwidth) == pytest.approx((32e-6, 430e9), rel=0.015)
    assert (gather.latency_s, gather.bus_bandwidth) == pytest.approx((48e-6, 335e9), rel=0.015)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\n[1,0]<stdout>:"),
        lambda text: text.replace("\n", "\x1b[0m\n2026-01-02T03:04:05Z 0: "),
        lambda text: text.replace("\n", "\nhost:1:1 [0] NCCL INFO float comm 16 4 done\n"),
        lambda text: text.replace("      -1", "      -1host:1:1 [0] NCCL INFO Connected\n"),
        lambda text: text.replace(" ", "\xa0"),
    ],
)
def test_output_as_people_save_it(read, change):
    assert read(change(EXAMPLE)) == read(EXAMPLE)


def test_options_fill_gaps(read):
    assert read(UNVERIFIED, collective="alltoall").tests[0].collective == "all_to_all"
    assert read(UNVERIFIED, name="allgather.log").tests[0].collective == "all_gather"
    test = read(output(1, ranks=()), chips=16, nodes=4).tests[0]
    assert (test.collective, test.chips, test.nodes) == ("send_recv", 16, 4)
    assert read(output(2 * 7 / 8, ranks=()), nodes=1).tests[0].chips == 8


def test_a_split_communicator_counts_one_group(read):
    ranks = "".join(
        f"# Rank {r} Group {r % 4} Pid 7 on host{r // 4} device {r % 4} [0x1] A\n" for r in range(16)
    )
    test = read(ranks + output(2 * 3 / 4, ranks=())).tests[0]
    assert (test.chips, test.nodes) == (4, 4)


def test_what_is_left_out_is_said(read):
    reading = read(output(1, marks="none 0") + ALL_REDUCE.replace(" 20.00 ", " 2.00 ", 1)[:-30])
    assert [len(test.rows) for test in reading.tests] == [11]
    assert "root rank" in reading.notes[0]
    assert "2 damaged rows" in reading.notes[1]


REFUSALS = [
    ("hello\n", {}, "Looked for rows of size"),
    (output(2 * 7 / 8, largest=20), {}, "-e 8G"),
    (output(0, ranks=[0]), {}, "one chip"),
    (UNVERIFIED, {}, "all_gather or all_to_all.*collective NAME"),
    (output(1, ranks=()), {}, "chips N"),
    (output(2 * 7 / 8, ranks=()), {}, "nodes N"),
    (output(2 * 7 / 8, ranks=()), {"chips": 64, "nodes": 8}, "fit no collective on 64"),
    (ALL_REDUCE, {"chips": 16}, "ran on 8"),
    (ALL_REDUCE, {"nodes": 1}, "ran on 2"),
    (ALL_REDUCE, {"collective": "all_gather"}, "is of all_reduce"),
    (ALL_REDUCE, {"collective": "all_reduse"}, "Did you mean all_reduce"),
]


@pytest.mark.parametrize(("text", "options", "message"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_refusals(read, text, options, message):
    with pytest.raises(InputError, match=message):
        read(text, **options)


def test_real_outputs(shared):
    folder = shared / "cluster-logs" / "nccl"
    for entry in json.loads((folder / "index.json").read_text())["files"]:
        tests = read_nccl(folder / entry["file"]).tests
        for test, link, right in zip(tests, links(tests), entry["tests"], strict=True):
            first, last = test.rows[0], test.rows[-1]
            assert test.collective.replace("_", "") == right["collective"].replace("_", "")
            assert (test.chips, test.nodes, len(test.rows)) == (
                right["ranks"],
                right["nodes"],
                right["nonzero_rows"],
            )
            assert (first.size_bytes, last.size_bytes) == (right["smallest_bytes"], right["largest_bytes"])
            assert first.time_s * 1e6 == pytest.approx(right["time_at_smallest_us"])
            assert last.bus_bandwidth / 1e9 == pytest.approx(right["busbw_at_largest_gbs"])
            on_bus = last.size_bytes * bus_factor(test.collective, test.chips)
            assert link.latency_s + on_bus / link.bus_bandwidth == pytest.approx(last.time_s, rel=0.02)


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(st.integers(0, len(ALL_REDUCE)), st.integers(0, 90), st.text("0159.e+- \n#", max_size=9))
    )
)
def test_damaged_output_gives_sound_links_or_is_refused(read, edits):
    text = ALL_REDUCE
    for at, length, insert in edits:
        text = text[:at] + insert + text[at + length :]
    with contextlib.suppress(InputError):
        assert all(link.nodes <= link.chips for link in links(read(text).tests))


def test_tabs_read_as_spaces_and_wrong_values_are_pointed_out():
    plain = read_nccl(Text("n.txt", EXAMPLE))
    assert read_nccl(Text("n.txt", EXAMPLE.replace("Rank ", "Rank\t"))) == plain
    (note,) = read_nccl(Text("n.txt", EXAMPLE.replace("428.49      0", "428.49     12"))).notes
    assert "all_reduce returned wrong values" in note
