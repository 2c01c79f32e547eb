import json
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshplan.cost.bubble import chunks_in_flight, idle_time
from meshplan.cost.perfetto import trace
from meshplan.cost.schedules import rank_order
from meshplan.cost.simulator import simulate
from meshplan.errors import InputError
from meshplan.spec.columns import SCHEDULES
from meshplan.spec.stages import rank_of_chunk

FIXED_VPP = {"gpipe": 1, "1f1b": 1, "zbv": 2, "dualpipe": 2}
DEFERRING = ("zero-bubble", "zbv", "dualpipe")


def even(schedule, pp, vpp, microbatches, f=1.0, b=1.0, w=1.0, hop=0.0):
    chunks = pp * vpp
    return simulate(schedule, pp, vpp, microbatches, [f] * chunks, [b] * chunks, [w] * chunks, hop)


@st.composite
def shapes(draw, schedules=SCHEDULES):
    schedule, pp = draw(st.sampled_from(schedules)), draw(st.integers(1, 8))
    vpp = FIXED_VPP.get(schedule) or draw(st.integers(1, 4))
    return schedule, pp, vpp, draw(st.integers(1, 4 * pp))


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@pytest.mark.parametrize(("pp", "microbatches", "share"), [(4, 1, 0.75), (4, 8, 0.2727), (16, 64, 0.1899)])
def test_classic_bubble(schedule, pp, microbatches, share):
    assert even(schedule, pp, 1, microbatches).bubble_share == pytest.approx(share, abs=5e-5)


def test_deferred_weight_gradients_leave_a_third_of_the_bubble():
    assert even("zero-bubble", 4, 1, 8).duration_s == 27
    assert even("zero-bubble", 4, 1, 8).bubble_share == pytest.approx(1 / 9)
    assert even("zero-bubble", 16, 1, 64).duration_s == 207


def test_zb_h1_matches_its_paper():
    # Qi et al. 2024, table 2: (p - 1)(F + B - W).
    assert even("zero-bubble", 8, 1, 24, 10, 13, 7).duration_s == 24 * 30 + 7 * (10 + 13 - 7)


@pytest.mark.parametrize("microbatches", [8, 12, 19, 32])
def test_interleaving_divides_the_bubble_by_the_chunks(microbatches):
    # Narayanan et al. 2021, section 2.2.2: (p - 1)(F + B) / v, where a rank's F + B is 12 here.
    assert even("interleaved", 8, 4, microbatches).duration_s == microbatches * 12 + 7 * 12 / 4


def test_zbv_never_idles_once_a_rank_has_started():
    timeline = even("zbv", 4, 2, 8)
    for rank in range(4):
        lane = [event for event in timeline.events if event.rank == rank]
        assert lane[-1].end_s - lane[0].start_s == 8 * 6


def test_dualpipe_matches_its_report():
    # DeepSeek-V3, table 2, for PP = 8 chunks: a bubble of (PP/2 - 1)(F&B + B - 3W) and PP + 1 activations.
    forward, backward, weight = 10, 20, 10
    timeline = even("dualpipe", 4, 2, 20, forward, backward - weight, weight)
    bubble = 3 * ((forward + backward) + backward - 3 * weight)
    assert timeline.duration_s == 20 * 2 * (forward + backward) + bubble
    assert timeline.peak_in_flight == (9, 9, 9, 9)


@pytest.mark.parametrize(
    ("schedule", "name"),
    [
        ("interleaved", "ScheduleInterleaved1F1B"),
        ("zero-bubble", "ScheduleInterleavedZeroBubble"),
        ("zbv", "ScheduleZBVZeroBubble"),
        ("dualpipe", "ScheduleDualPipeV"),
    ],
)
@pytest.mark.parametrize(("pp", "microbatches"), [(2, 4), (3, 8), (4, 10), (5, 20)])
@pytest.mark.engine
def test_orders_are_those_that_pytorch_runs(schedule, name, pp, microbatches):
    from torch.distributed.pipelining import schedules

    theirs = object.__new__(getattr(schedules, name))  # its constructor needs a process group
    theirs.pp_group_size, theirs.n_local_stages, theirs.num_stages = pp, 2, 2 * pp
    theirs._n_microbatches, theirs.microbatches_per_round = microbatches, microbatches // (microbatches // pp)
    letters = {"F": "F", "B": "I", "BW": "B", "W": "W"}
    for rank in range(pp):
        chunks = [chunk for chunk in range(2 * pp) if rank_of_chunk(chunk, pp, schedule) == rank]
        actions = filter(None, theirs._calculate_single_rank_operations(rank))
        assert [
            [f"{chunks[lap]}{letters[kind]}{microbatch}" for kind, lap, microbatch in piece]
            for piece in rank_order(schedule, pp, 2, microbatches, rank)
        ] == [list(map(str, action.sub_actions or [action])) for action in actions]


def test_activations_held():
    assert even("gpipe", 4, 1, 8).peak_in_flight == (8, 8, 8, 8)
    assert even("1f1b", 4, 1, 8).peak_in_flight == (4, 3, 2, 1)
    assert even("zbv", 4, 2, 8).peak_in_flight == (8, 8, 8, 8)
    # Korthikanti et al. 2022, section 4.2.3: the first rank holds 1 + (p - 1) / (p v) of the model.
    assert even("interleaved", 4, 3, 16).peak_in_flight[0] == 12 + 3


def test_a_slow_last_stage_sets_the_pace():
    timeline = simulate("1f1b", 3, 1, 10, [1, 1, 2], [1, 1, 2], [1, 1, 2], hop_s=0)
    assert timeline.duration_s == 3 + 3 + 10 * 6


@settings(max_examples=100)
@given(shapes(), st.integers(0, 2**32), st.floats(0, 2))
def test_any_timeline_respects_every_dependency(shape, seed, hop):
    schedule, pp, vpp, microbatches = shape
    times = np.random.default_rng(seed).uniform(0, 2, (3, pp * vpp))
    timeline = simulate(*shape, *times, hop)
    events = {(event.kind, event.chunk, event.microbatch): event for event in timeline.events}
    assert len(events) == len(timeline.events)
    assert sum(event.end_s - event.start_s for event in events.values()) == pytest.approx(
        microbatches * times.sum()
    )
    assert all(a.end_s <= b.start_s for a, b in pairwise(timeline.events) if a.rank == b.rank)
    assert all(event.rank == rank_of_chunk(event.chunk, pp, schedule) for event in events.values())
    for microbatch in range(microbatches):
        forwards = [events["F", chunk, microbatch] for chunk in range(pp * vpp)]
        backwards = [events["B", chunk, microbatch] for chunk in reversed(range(pp * vpp))]
        assert all(a.end_s + hop * (a.rank != b.rank) <= b.start_s for a, b in pairwise(forwards + backwards))
    assert all(
        e.start_s >= events["B", e.chunk, e.microbatch].end_s for e in events.values() if e.kind == "W"
    )


@pytest.mark.parametrize("schedule", SCHEDULES)
@settings(max_examples=120)
@given(data=st.data())
def test_closed_forms_match_the_simulator(schedule, data):
    _, pp, vpp, microbatches = shape = data.draw(shapes([schedule]))
    is_deferring, is_exact = schedule in DEFERRING, schedule in ("gpipe", "1f1b")
    b = data.draw(st.floats(1 / 1.1 if is_deferring else 0.2, 4))
    w = data.draw(st.floats(0, 1 if is_deferring else 3))
    hop = data.draw(st.floats(0, 5 if is_exact else 0.1))
    timeline, code = even(*shape, 1, b, w, hop), SCHEDULES.index(schedule)
    idle = idle_time(code, pp, vpp, microbatches, vpp, vpp * b, vpp * w, hop)
    duration = idle + microbatches * vpp * (1 + b + w)
    assert duration == pytest.approx(timeline.duration_s, rel=1e-9 if is_exact else 0.02)
    assert tuple(chunks_in_flight(code, pp, vpp, microbatches, np.arange(pp))) == timeline.peak_in_flight


def test_closed_forms_broadcast():
    codes, vpp, microbatches = (
        np.arange(6)[:, None],
        np.array([1, 1, 3, 2, 2, 2])[:, None],
        np.array([2, 9, 40]),
    )
    together = idle_time(codes, 4, vpp, microbatches, 1.0, 1.2, 0.8, 0.01)
    apart = [[idle_time(c, 4, vpp[c, 0], m, 1.0, 1.2, 0.8, 0.01) for m in microbatches] for c in range(6)]
    assert np.array_equal(together, apart)
    assert not idle_time(codes, 1, vpp, microbatches, 1.0, 1.2, 0.8, 0.01).any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("1f2b", 2, 1, 4), "Did you mean 1f1b"),
        (("zbv", 2, 1, 4), "Use vpp 2"),
        (("1f1b", 2, 1, 0), "at least 1"),
        (("1f1b", 64, 1, 10**9), "over the limit of 400,000"),
        (("1f1b", 2, 1, 4, float("nan")), "not finite"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(InputError, match=message):
        even(*arguments)


def test_trace_has_a_named_track_per_rank_and_slices_that_never_overlap():
    timeline = even("zero-bubble", 3, 2, 6, 1e-3 / 3, 1e-3 / 7, 1e-3 / 11)
    events = json.loads(json.dumps(trace(timeline)))["traceEvents"]
    names = [event["args"]["name"] for event in events if event["name"] == "thread_name"]
    slices = [event for event in events if event["ph"] == "X"]
    assert names == ["rank 0", "rank 1", "rank 2"]
    assert len(slices) == 3 * 2 * 6 * 3
    assert max(each["ts"] + each["dur"] for each in slices) == pytest.approx(timeline.duration_s * 1e6)
    for a, b in pairwise(slices):
        assert a["tid"] != b["tid"] or round(a["ts"] * 1e3) + round(a["dur"] * 1e3) <= round(b["ts"] * 1e3)
