"""Which of torchtitan's attention backends is which generation of kernel."""

from meshplan.spec.hardware import Hardware
from meshplan.spec.job import AttentionKernel, Workload
from meshplan.spec.model import Model

# The first three are kernels of torch's scaled_dot_product_attention, with a causal mask only. The
# others take any mask: FlexAttention in Triton or on FlashAttention 4, and FlashAttention 3 or 4 itself.
KERNEL_OF: dict[str, AttentionKernel] = {
    "math": "naive",
    "flash": "flash2",
    "cudnn": "flash3",
    "flex": "flash2",
    "flex_flash": "flash3",
    "varlen": "flash3",
}


def is_hopper_or_later(chip: Hardware) -> bool:
    """Compute capability 9 or 10. Workstation cards with fp8 are 8.9 or 12, and lack those kernels."""
    in_data_centres = chip.fabric != "pcie" or (chip.bf16_flops or 0) > 7e14
    return chip.vendor == "nvidia" and bool(chip.fp8_flops) and in_data_centres


def has_windows(model: Model, seq_len: int | None) -> bool:
    """A window as long as the sequence is no window."""
    return "W" in model.mixer_pattern and (seq_len is None or (model.window or 0) < seq_len)


def needs_flex(model: Model, workload: Workload) -> bool:
    return bool(workload.document_len) or has_windows(model, workload.seq_len) or "sinks" in model.traits


def backend_for(kernel: AttentionKernel, model: Model, workload: Workload) -> str | None:
    """None where torchtitan has no kernel of that generation for this job."""
    masked, half = needs_flex(model, workload), workload.precision != "fp32"
    if kernel == "flash2":  # torch's own flash kernel takes only 16 bits, and one width of head
        return "flash" if half and not masked and model.mla is None else "flex"
    # Sinks need a gradient that FlashAttention 4 lacks: torch/_inductor/kernel/flex/flex_attention.py.
    if kernel == "flash3" and half and "sinks" not in model.traits:
        return "flex_flash" if masked else "cudnn"
    return "math" if kernel == "naive" and not masked else None
