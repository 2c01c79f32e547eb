# mypy: disable-error-code="import-not-found, no-untyped-call, attr-defined"
"""One step of torchtitan's Trainer, as one rank of a fake process group, on tensors without data."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from stand_ins import BACKEND, attend, configure, job_of, launch_of, needs_gpu_kernels, replace  # isort: split

import torch
import torch.distributed as dist
from live_bytes import LiveBytes
from torch import Tensor, UntypedStorage, nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import partitioners
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools import fake_collectives  # noqa: F401  (lets fake tensors into collectives)
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.pipelining import _utils as metadata
from torch.distributed.pipelining import schedules
from torch.distributed.pipelining.stage import PipelineStage
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.nn.attention.flex_attention import AuxOutput, BlockMask
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes
from torchtitan import trainer as training
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.models.common import attention, decoder, token_dispatcher
from torchtitan.models.deepseek_v3.mtp import MTPLoss

_MOST_ROUNDS = 2  # of a pipeline's microbatches over its chunks; the steady state has begun by then


def _wrap(owner: Any, name: str, context: Callable[[], Any]) -> None:
    original = getattr(owner, name)

    def inside(*args: Any, **kwargs: Any) -> Any:
        with context():
            return original(*args, **kwargs)

    setattr(owner, name, inside)


def _use_gpu_kernels() -> None:
    """The CPU's own keep other tensors for the backward pass. Tokens go evenly to the experts."""

    def flex(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple[Tensor, Any]:
        out, log_sums = attend(query, key, value, options["scale"])
        return out, AuxOutput(lse=log_sums.flatten(2))

    def even_counts(_: Any, sent: Tensor, arriving: Tensor, ranks: int) -> tuple[Tensor, None, None]:
        return arriving.reshape(-1), None, None

    def rms_norm(self: nn.RMSNorm, input: Tensor) -> Any:
        return torch.ops.aten._fused_rms_norm(input, self.normalized_shape, self.weight, self.eps)[0]

    # With a kernel of its own, the operator is not taken apart. On fake tensors none is ever called.
    torch.library.impl("aten::_fused_rms_norm", "cpu")(lambda *_: None)
    replace(nn.RMSNorm, forward=rms_norm)
    no_blocks = torch.zeros(1, 1, 1, dtype=torch.int32)
    any_mask = BlockMask.from_kv_blocks(no_blocks, no_blocks[..., None])
    replace(decoder, create_attention_mask=lambda *_, **__: any_mask)
    replace(attention.FlexAttention, _compiled_flex_attn=flex)
    replace(token_dispatcher.AllToAllTokenDispatcher, _sync_token_count_exchange=even_counts)
    shard_inputs = training.prepare_context_parallel_input

    def shard_all_but_masks(inputs: Tensor, labels: Tensor, more: Any, *rest: Any) -> Any:
        inputs, labels, sharded = shard_inputs(inputs, labels, {"positions": more["positions"]}, *rest)
        return inputs, labels, more | sharded

    replace(training, prepare_context_parallel_input=shard_all_but_masks, int=lambda _: 0)
    if hybrid := sys.modules.get("torchtitan.models.qwen3_5.model"):
        replace(attention, create_varlen_metadata_for_document=lambda *_, **__: None)
        replace(hybrid, _fla_chunk_gated_delta_rule=lambda *inputs, **_: (_DeltaRule.apply(*inputs),))


class _DeltaRule(torch.autograd.Function):
    """Keeps its inputs for the backward pass, as the chunked kernel does."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        return torch.empty_like(inputs[2])

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def _watch(meter: LiveBytes) -> None:
    resize = UntypedStorage.resize_

    def resize_and_count(storage: UntypedStorage, size: int) -> None:  # how FSDP frees gathered weights
        resize(storage, size)
        meter.resized(storage)

    def run_graph(graph: Any, _: Any) -> Any:
        def run(inputs: list[Any]) -> Any:
            with meter.setting(fusing=True):
                outputs = torch.fx.Interpreter(graph).boxed_run(inputs)
            meter.hold(outputs, maker="compiled")
            return outputs

        replace(run, _boxed_call=True)
        return run

    replace(partitioners, has_recomputable_rng_ops=lambda _: False)  # attention has no dropout to replay
    # Inductor's own choice of what to save for the backward pass, without its kernels.
    compiler = aot_autograd(
        fw_compiler=run_graph,
        partition_fn=partitioners.min_cut_rematerialization_partition,
        decompositions=select_decomp_table(),
    )
    torch._dynamo.register_backend(lambda graph, inputs: compiler(graph, inputs), name=BACKEND)
    replace(UntypedStorage, resize_=resize_and_count)
    for name in ("_propagate_tensor_meta_non_cached", "propagate_op_sharding_non_cached"):
        _wrap(ShardingPropagator, name, _disable_current_modes)  # its scratch tensors have the global size
    for name in ("unshard", "wait_for_unshard"):
        _wrap(FSDPParamGroup, name, lambda: meter.setting(kind="gathered weights"))
    _wrap(FSDPParamGroup, "post_backward", lambda: meter.setting(kind="gradients"))
    for loss in (ChunkedLossWrapper, CrossEntropyLoss, MTPLoss):
        _wrap(loss, "__call__", lambda: meter.setting(kind="loss"))


def _without_peers(trainer: Any, meter: LiveBytes, job: Any) -> None:
    """A stage learns the shapes of its inputs and gradients from its neighbours."""
    layout, dims = job["layout"], trainer.parallel_dims
    split = layout["tp"] if layout["sp"] else 1
    shape = layout["micro_batch"], job["workload"]["seq_len"] // layout["cp"] // split, job["model"]["hidden"]
    dtype = torch.float32 if job["workload"]["precision"] == "fp32" else torch.bfloat16

    def receive(stage: Any, source: int) -> Any:
        if source > stage.stage_index:
            like = (dataclasses.replace(each, requires_grad=False) for each in stage._stage_meta.outputs)
            return metadata._StageBackwardMeta(tuple(like))
        hidden = torch.empty(shape, dtype=dtype, requires_grad=True)
        if dims.tp_enabled:
            hidden = DTensor.from_local(hidden, dims.get_mesh("tp"), [Shard(1) if split > 1 else Replicate()])
        return metadata._StageForwardMeta((metadata.extract_tensor_meta(hidden),))

    def agree(_: Any, stages: list[Any], *__: Any) -> None:
        for stage in stages:
            stage._inference_mode = metadata.InferenceMode.DYNAMIC

    def transfer(operations: list[Any], desc: str | None = None) -> list[Any]:
        return [SimpleNamespace(wait=lambda: None, keeps_alive=operations)]

    replace(PipelineStage, _recv_meta=receive, _send_meta=lambda *_: None)
    replace(schedules._PipelineSchedule, _warmup_p2p=agree)
    replace(schedules, _batch_p2p=transfer)
    for name in ("_setup_forward_recv_info", "_create_grad_recv_info"):
        _wrap(PipelineStage, name, lambda: meter.setting(kind="pipeline buffers"))


def _shorten(config: Any, layout: Any, microbatches: int) -> int:
    """Microbatches after the first few reach no new peak. Returns how many are left to run."""
    most = _MOST_ROUNDS * layout["pp"] * layout["vpp"]
    kept = microbatches if layout["pp"] > 1 and layout["schedule"] == "gpipe" else min(microbatches, most)
    config.training.global_batch_size = kept * layout["micro_batch"] * layout["dp"]
    if layout["pp"] > 1:
        config.training.local_batch_size = kept * layout["micro_batch"]
    return kept


def _hold_state(trainer: Any, meter: LiveBytes, offloaded: bool) -> None:
    """What an earlier step would have left behind."""
    weights = [each for part in trainer.model_parts for each in part.parameters()]
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    trainer.optimizers.step()
    state = {
        "weights": weights,
        "gradients": [each.grad for each in weights],
        "optimizer state": [list(each.state.values()) for each in trainer.optimizers],
    }
    meter.hold([list(part.buffers()) for part in trainer.model_parts], "tables")
    for kind, tensors in state.items():
        if offloaded:
            meter.move_to_host(tensors)
        else:
            meter.hold(tensors, kind)
    if offloaded:
        reduce = FSDPParamGroup.post_backward

        def reduce_and_offload(group: Any, *unused: Any) -> None:
            reduce(group, *unused)
            meter.move_to_host([each.sharded_param.grad for each in group.fsdp_params])

        replace(FSDPParamGroup, post_backward=reduce_and_offload)


def _tie_weights(model: Any, **_: Any) -> None:
    """All that initialising does to memory: tensor parallelism unties the embedding, and this ties it
    again."""
    if model.enable_weight_tying:
        model.tok_embeddings.weight = model.lm_head.weight


def _batches(shape: tuple[int, int]) -> Iterator[Any]:
    while True:
        tokens = torch.zeros(shape, dtype=torch.long)
        yield {"input": tokens, "positions": tokens.clone()}, tokens.clone()


def _show_layers(trainer: Any, microbatches: int, progress: Callable[[str], None]) -> None:
    layers = [each for part in trainer.model_parts for each in part.layers.values()]
    total, passes, forward = len(layers) * microbatches, count(1), FSDPParamGroup.post_forward
    ours = set(layers)

    def count_pass(group: Any, module: nn.Module, *rest: Any) -> Any:
        if module in ours and (done := next(passes)) <= total and done % -(-total // 10) == 0:
            progress(f"{done} of {total} forward passes through a layer")
        return forward(group, module, *rest)

    replace(FSDPParamGroup, post_forward=count_pass)


def _basis(job: Any) -> str:
    sentences = [
        "These are the live tensors in one step of torchtitan's Trainer, on fake tensors. They leave out the "
        "allocator's cache, kernel workspaces and communication buffers.",
        *["The compiler chose what to save; its fusions are imitated."] * job["stack"]["compile"],
        *["Experts get equal shares, sent by all-to-all."] * ("moe" in job["model"]),
        *[f"{job['workload']['precision']} needs a GPU's kernels, so bf16 was counted."]
        * needs_gpu_kernels(job),
    ]
    return " ".join(sentences)


def rehearse(folder: Path, stage: int, progress: Callable[[str], None]) -> dict[str, Any]:
    job, (ranks, arguments) = job_of(folder), launch_of(folder)
    layout, config, meter = job["layout"], configure(folder, arguments), LiveBytes()
    offloaded, config.training.enable_cpu_offload = config.training.enable_cpu_offload, False
    microbatches = job["workload"]["global_batch"] // (layout["dp"] * layout["micro_batch"])
    kept = _shorten(config, layout, microbatches)

    progress("building and sharding the model")
    dist.init_process_group("fake", store=FakeStore(), rank=stage * ranks // layout["pp"], world_size=ranks)
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    _wrap(nn.Module, "to_empty", lambda: fake)  # sharding itself needs real tensors
    replace(decoder.Decoder, init_weights=_tie_weights)
    _use_gpu_kernels()
    _watch(meter)
    trainer = config.build()
    trainer.step = 2
    trainer.metrics_processor.should_log = lambda _: False

    progress("compiling and running a step" if config.compile.enable else "running a step")
    _without_peers(trainer, meter, job)
    _show_layers(trainer, kept, progress)
    with fake:
        _hold_state(trainer, meter, offloaded)
        with meter:
            trainer.train_step(_batches((layout["micro_batch"], job["workload"]["seq_len"])))
    parts = meter.peak_by(lambda kind, _: kind)
    if "pipeline buffers" in parts:  # there is one for every microbatch
        parts["pipeline buffers"] = parts["pipeline buffers"] * microbatches // kept
    return {
        "peak_bytes": sum(parts.values()),
        "stage": stage,
        "basis": _basis(job),
        "parts": parts,
        "tensors": dict(list(meter.peak_by(lambda kind, maker: f"{kind}: {maker}").items())[:25]),
    }
