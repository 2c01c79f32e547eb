"""When a measurement is too far from what was expected for our own error to explain."""

from meshplan.evidence.links import _FAR_BELOW, _specified
from meshplan.spec.hardware import Hardware
from meshplan.spec.profile import Link

FAR = 1.5  # half-widths of the 80% interval, in logarithms: about the ends of a 95% interval


def far_limits(expected_s: float, high_s: float) -> tuple[float, float]:
    """`high_s` is the upper end of the 80% interval."""
    reach = (high_s / expected_s) ** FAR
    return expected_s / reach, expected_s * reach


specified_bandwidth = _specified


def is_far_below(link: Link, chip: Hardware) -> bool:
    return link.bus_bandwidth < _FAR_BELOW * _specified(link, chip)
