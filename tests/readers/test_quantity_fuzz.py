import contextlib
import math

from hypothesis import given, settings
from hypothesis import strategies as st

from meshplan.errors import InputError
from meshplan.spec.quantity import parse_count, parse_quantity

SCALES = {"": 1, "k": 10**3, "M": 10**6, "B": 10**9, "T": 10**12, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}


@given(st.integers(0, 10**12), st.sampled_from(list(SCALES)), st.sampled_from(["d", ",", "_"]))
def test_counts_are_exact(number, suffix, grouping):
    assert parse_count(f"{number:{grouping}}{suffix}") == number * SCALES[suffix]


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_floats_read_back(number):
    assert parse_quantity(repr(number)) == number


@settings(max_examples=400)
@given(st.text("0123456789.,_ eE+-kKmMiBTP", max_size=12) | st.text(max_size=5) | st.floats() | st.integers())
def test_anything_is_a_finite_number_or_refused(value):
    with contextlib.suppress(InputError):
        quantity = parse_quantity(value)
        assert math.isfinite(quantity)
        assert float(parse_count(value)) == quantity
