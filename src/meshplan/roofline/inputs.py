"""A real model and a real chip, reduced to the roofline's few numbers."""

from dataclasses import dataclass
from functools import lru_cache

from meshplan.catalog.hardware import usual_flops, with_figures
from meshplan.errors import InputError
from meshplan.roofline.sustained import sustained_factors
from meshplan.spec.hardware import Hardware
from meshplan.spec.model import Model
from meshplan.spec.profile import Profile


@dataclass(frozen=True)
class Shape:
    values: dict[str, float]
    params: int
    active_params: int
    notes: tuple[str, ...]  # where the model departs from a stack of like layers


@lru_cache(maxsize=256)
def shape_of(model: Model) -> Shape:
    parts = [block.feed_forward for block in model.blocks if block.feed_forward]
    if not parts:
        raise InputError(
            "The model has no feed-forward layers, which are what a roofline times. Use `estimate`."
        )
    routings = [part.routing for part in parts if part.routing]
    width, routed, chosen, shared, notes = float(model.ffn), 1, 1, 0.0, []
    if len(parts) < model.layers:
        notes.append(f"Only the {len(parts)} layers that have a feed-forward part are counted.")
    if model.moe and routings:
        routed, chosen, latent = routings[0].experts, routings[0].top_k, routings[0].width
        width = model.moe.expert_ffn * latent / model.hidden
        shared = model.moe.shared_ffn / width
        if len(routings) < len(parts):
            notes.append(
                f"Every layer is taken to have experts; {len(parts) - len(routings)} really have none."
            )
        if latent != model.hidden:
            notes.append(
                f"The experts work in a space {latent:,} wide, so F is the width with the same weights and "
                "FLOPs at D. Expert traffic is overstated."
            )
    values = {
        "hidden": model.hidden,
        "ffn": width,
        "layers": len(parts),
        "experts": routed + shared,
        "active_experts": chosen + shared,
        "shared_experts": shared,
        "heads": model.heads,
        "kv_heads": model.kv_heads,
        "head_dim": model.head_dim,
        "vocab": model.vocab,
    }
    return Shape(values, model.params, model.active_params, tuple(notes))


def as_measured(hardware: Hardware, profile: Profile | None) -> Hardware:
    if profile and profile.hardware == hardware.name:
        return with_figures(hardware, profile.figures, at="profile.figures")
    return hardware


def profile_notes(hardware: Hardware, profile: Profile | None) -> tuple[str, ...]:
    if not profile:
        return ()
    if profile.hardware != hardware.name:
        return (f"The profile was measured on {profile.hardware}, so it is not applied to {hardware.name}.",)
    unused = profile.links or profile.runs
    return ("A roofline takes only the profile's figures, not its timed links and runs.",) if unused else ()


def figures_of(hardware: Hardware) -> dict[str, float]:
    """A torus axis is a ring that runs both ways, so it carries twice what one link does."""
    torus = hardware.fabric == "torus"
    return {
        "torus": torus,
        "peak_flops": usual_flops(hardware),
        "link_bandwidth": hardware.scale_up_bandwidth * (2 if torus else 1),
        "network_bandwidth": hardware.scale_out_bandwidth,
        "domain": hardware.scale_up_domain,
        "hbm_bytes": hardware.hbm_bytes,
        "hbm_bandwidth": hardware.hbm_bandwidth,
        "dp_axes": max((hardware.torus_axes or 1) - 1, 1) if torus else 1,
        "tp_axes": 1,
        **sustained_factors(hardware),
    }
