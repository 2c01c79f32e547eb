"""The words that go with a kind of hardware."""

from dataclasses import dataclass

from meshplan.catalog.hardware import LARGEST_HOST
from meshplan.spec.hardware import Hardware


@dataclass(frozen=True)
class Words:
    chip: str
    link: str
    link_basis: str
    domain: str
    network: str

    def fill(self, text: str) -> str:
        return text.format_map(vars(self))


def words_for(hardware: Hardware) -> Words:
    if hardware.fabric == "torus":
        return Words("chip", "ICI", "both ways along one axis", "pod", "the data-centre network")
    links = {"nvidia": "NVLink", "amd": "Infinity Fabric"}
    return Words(
        chip="GPU" if hardware.vendor in links else "chip",
        link="PCIe" if hardware.fabric == "pcie" else links.get(hardware.vendor, "the fast link"),
        link_basis="one way",
        domain="node" if hardware.scale_up_domain <= LARGEST_HOST else "rack",
        network="the scale-out network",
    )
