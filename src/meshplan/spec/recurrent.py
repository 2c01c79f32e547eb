"""Token mixers that carry a state of fixed size, so that their work does not grow with the sequence."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from meshplan.spec.shapes import LinearAttention, Mamba, Mamba1, Traits
from meshplan.spec.tensors import AttentionCore, Part, Tensor, linear, norm

_APPROXIMATION = (
    "{} counts the FLOPs of its recurrence and saves no state between chunks; real kernels do more of both."
)


@dataclass(frozen=True)
class DeltaNet(Part):
    """Linear attention under the gated delta rule, with a decay per head or, in Kimi's, per channel."""

    frame: tuple[Tensor, ...]
    hidden: int
    shape: LinearAttention

    @property
    def label(self) -> str:
        return f"linear attention {self.shape.heads} × {self.shape.head_dim}"

    @property
    def _values(self) -> int:
        return self.shape.heads * self.shape.head_dim

    @property
    def _channels(self) -> int:
        return 2 * self.shape.key_heads * self.shape.key_dim + self._values

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        shape = self.shape
        gate = 0 if shape.kind == "kimi_delta" else self._values
        rates = shape.heads * (2 if shape.kind == "gated_delta" else 1)
        return (
            *self.frame,
            *linear("in", self._channels + gate + rates, self.hidden, "column"),
            Tensor("conv", (self._channels, shape.conv), "other", "column"),
            *self._decay(),
            *(() if gate else self._low_rank("gate", self._values)),
            *norm("out_norm", shape.head_dim),
            *linear("out", self.hidden, self._values, "row"),
        )

    def _decay(self) -> Iterator[Tensor]:
        shape = self.shape
        decays = shape.heads if shape.kind == "gated_delta" else shape.heads * shape.key_dim
        if shape.kind != "gated_delta":
            yield from self._low_rank("decay", decays)
        yield Tensor("step_bias", (decays,), "other", "column")
        # Kimi K3's checkpoint holds this at the width of a head, not one for each head.
        rates = shape.head_dim if shape.kind == "kimi_delta_full_gate" else shape.heads
        yield Tensor("decay_rate", (rates,), "other", "column")

    def _low_rank(self, name: str, outputs: int) -> tuple[Tensor, ...]:
        rank = self.shape.head_dim
        return (*linear(f"{name}_down", rank, self.hidden), *linear(name, outputs, rank, "column"))

    def mixing_flops(self, seq_len: int, *, causal: bool = True) -> float:
        return 6 * self._values * self.shape.key_dim  # recall from the state, correct it, read it out

    @property
    def extra_saved(self) -> float:
        return self._channels + self._values  # after the convolution, and before the gated norm

    @property
    def approximation(self) -> str:
        return _APPROXIMATION.format("Linear attention")


@dataclass(frozen=True)
class StateSpace(Part):
    """Mamba-2."""

    frame: tuple[Tensor, ...]
    hidden: int
    shape: Mamba
    traits: Traits = frozenset()

    @property
    def label(self) -> str:
        return f"Mamba-2 {self.shape.heads} × {self.shape.head_dim}, state {self.shape.state}"

    @property
    def _inner(self) -> int:
        return self.shape.heads * self.shape.head_dim

    @property
    def _channels(self) -> int:
        return self._inner + 2 * self.shape.groups * self.shape.state

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        heads, has = self.shape.heads, self.traits
        in_bias, out_bias = (
            "mamba_bias" in has or each in has for each in ("mamba_in_bias", "mamba_out_bias")
        )
        taps = self.shape.conv + ("mamba_conv_bias" in has)
        out_norm = Tensor("out_norm", (self._inner,), "other", "column")  # grouped, so sharded with its heads
        return (
            *self.frame,
            *linear("in", self._inner + self._channels + heads, self.hidden, "column", bias=in_bias),
            Tensor("conv", (self._channels, taps), "other", "column"),
            Tensor("step_decay_skip", (heads, 3), "other", "column"),
            *(() if "no_mamba_norm" in has else (out_norm,)),
            *linear("out", self.hidden, self._inner, "row", bias=out_bias),
        )

    def mixing_flops(self, seq_len: int, *, causal: bool = True) -> float:
        return 4 * self._inner * self.shape.state  # write to the state, and read it out

    @property
    def extra_saved(self) -> float:
        return self._channels + self._inner  # after the convolution, and before the gated norm

    @property
    def approximation(self) -> str:
        return _APPROXIMATION.format("Mamba-2")


@dataclass(frozen=True)
class SelectiveScan(Part):
    """Mamba-1, with Jamba's norms on the step and on the state's two projections."""

    frame: tuple[Tensor, ...]
    hidden: int
    shape: Mamba1
    traits: Traits = frozenset()

    @property
    def label(self) -> str:
        return f"Mamba-1 {self.shape.width:,}, state {self.shape.state}"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        shape, bias = self.shape, "mamba_bias" in self.traits
        selection = shape.step_rank + 2 * shape.state
        return (
            *self.frame,
            *linear("in", 2 * shape.width, self.hidden, "column", bias=bias),
            Tensor("conv", (shape.width, shape.conv + ("mamba_conv_bias" in self.traits)), "other", "column"),
            *linear("select", selection, shape.width, "row"),
            *norm("select_norm", selection),
            *linear("step", shape.width, shape.step_rank, "column", bias=True),
            Tensor("decay_skip", (shape.width, shape.state + 1), "other", "column"),
            *linear("out", self.hidden, shape.width, "row", bias=bias),
        )

    def mixing_flops(self, seq_len: int, *, causal: bool = True) -> float:
        return 4 * self.shape.width * self.shape.state  # write to the state, and read it out

    @property
    def extra_saved(self) -> float:
        return self.shape.width  # before the gate

    @property
    def approximation(self) -> str:
        return _APPROXIMATION.format("Mamba-1")


@dataclass(frozen=True)
class GatedConvolution(Part):
    """LFM2's mixer: a short convolution over each channel, between two gates."""

    frame: tuple[Tensor, ...]
    hidden: int
    length: int
    bias: bool

    @property
    def label(self) -> str:
        return f"gated convolution over {self.length}"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (
            *self.frame,
            *linear("in", 3 * self.hidden, self.hidden, "column", bias=self.bias),
            Tensor("conv", (self.hidden, self.length + self.bias), "other", "column"),
            *linear("out", self.hidden, self.hidden, "row", bias=self.bias),
        )

    def mixing_flops(self, seq_len: int, *, causal: bool = True) -> float:
        return 2 * self.hidden * self.length

    @property
    def extra_saved(self) -> float:
        return 2 * self.hidden  # before and after the convolution


@dataclass(frozen=True)
class ParallelMixers(Part):
    """Attention and Mamba-2 on one input, their outputs added. The attention holds the frame."""

    attention: Part
    mamba: StateSpace

    @property
    def label(self) -> str:
        return f"{self.attention.label} beside {self.mamba.label}"

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        renamed = (replace(tensor, name=f"mamba.{tensor.name}") for tensor in self.mamba.tensors)
        return (*self.attention.tensors, *renamed)

    def mixing_flops(self, seq_len: int, *, causal: bool = True) -> float:
        return sum(part.mixing_flops(seq_len, causal=causal) for part in (self.attention, self.mamba))

    @property
    def extra_saved(self) -> float:
        return self.attention.extra_saved + self.mamba.extra_saved

    @property
    def core(self) -> AttentionCore | None:
        return self.attention.core

    @property
    def approximation(self) -> str:
        return self.mamba.approximation
