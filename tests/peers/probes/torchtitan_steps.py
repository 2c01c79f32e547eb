"""Real optimizer steps of exports, by torchtitan's own Trainer on gloo: python torchtitan_steps.py DIR...

Each folder gets answer.json, and the ranks' output in log.txt.
"""

import json
import os
import signal
import sys
import traceback
import zlib
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

SOURCE = Path(__file__).parents[3] / "src" / "meshplan"
sys.path += [str(SOURCE / "trainers" / "torchtitan" / "on_cpu")]
stand_ins = import_module("stand_ins")

import runpy  # noqa: E402

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule  # noqa: E402
from torch.distributed.tensor import distribute_tensor  # noqa: E402
from torch.nn.attention.flex_attention import AuxOutput, create_mask  # noqa: E402
from torchtitan.components.optimizer.optimizer import canonical_fqn  # noqa: E402
from torchtitan.distributed import fsdp  # noqa: E402
from torchtitan.models import deepseek_v3, qwen3  # noqa: E402, F401  (imported once, before the ranks fork)
from torchtitan.models.common import attention  # noqa: E402
from torchtitan.tools.logging import init_logger  # noqa: E402

STEPS = int(os.environ.get("PROBE_STEPS", 3))
PATIENCE_S = 900


def scores_of(query, key, visible, scale):
    key = key.repeat_interleave(query.size(1) // key.size(1), 1)
    scores = query.float() @ key.float().mT * (scale or query.size(-1) ** -0.5)
    return scores.masked_fill(~visible, -torch.inf)


def masked_attention(query, key, value, visible, scale):
    scores = scores_of(query, key, visible, scale)
    value = value.repeat_interleave(query.size(1) // value.size(1), 1)
    return (scores.softmax(-1) @ value.float()).to(query.dtype), scores.logsumexp(-1)


def flex(query, key, value, *, block_mask, scale, **_):
    visible = create_mask(block_mask.mask_mod, len(query), 1, query.size(2), key.size(2), "cpu")
    out, log_sums = masked_attention(query, key, value, visible, scale)
    return out, AuxOutput(lse=log_sums)


def visible_to(query, key, causal):
    everything = torch.ones(query.size(2), key.size(2), dtype=torch.bool)
    return everything.tril() if causal else everything


def by_token(heads):
    return heads.transpose(1, 2).contiguous().transpose(1, 2)


@torch.library.impl("aten::_scaled_dot_product_cudnn_attention", "cpu")
def cudnn(query, key, value, bias, log_sums, dropout=0.0, causal=False, debug=False, *, scale=None):
    out, log_sums = masked_attention(query, key, value, visible_to(query, key, causal), scale)
    out = by_token(out) if query.transpose(1, 2).is_contiguous() else out
    seeds = torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long)
    return out, log_sums[..., None], None, None, query.size(2), key.size(2), *seeds, None


@torch.library.impl("aten::_scaled_dot_product_cudnn_attention_backward", "cpu")
def cudnn_backward(grad, query, key, value, out, log_sums, *rest, scale=None):
    """From the saved sums, as ring attention calls it with those of the whole sequence."""
    groups, factor = query.size(1) // key.size(1), scale or query.size(-1) ** -0.5
    scores = scores_of(query, key, visible_to(query, key, rest[-1]), scale)
    weights, grad = (scores - log_sums.reshape(*scores.shape[:3], 1)).exp(), grad.float()
    keys, values = (each.float().repeat_interleave(groups, 1) for each in (key, value))
    grad_scores = weights * (grad @ values.mT - (grad * out).sum(-1, keepdim=True)) * factor
    shared = (
        each.unflatten(1, (-1, groups)).sum(2) for each in (grad_scores.mT @ query.float(), weights.mT @ grad)
    )
    grads = zip((query, key, value), (grad_scores @ keys, *shared), strict=True)
    return tuple(torch.empty_like(each).copy_(its) for each, its in grads)


def delta_rule(query, key, value, decay, rate, **_):
    """Any causal mixing will do, that keeps to one head and gives every input a gradient."""
    return ((value * (rate * decay.exp() + (query * key).sum(-1))[..., None]).to(value.dtype),)


def adamw(weights, grads, means, squares, *rest, step=torch._fused_adamw_, **options):
    """Only the GPU's kernel takes moments of another type than the weights."""
    cast = [[each.to(weights[0].dtype) for each in moments] for moments in (means, squares)]
    step(weights, grads, *cast, *rest, **options)
    for moment, updated in zip(means + squares, cast[0] + cast[1], strict=True):
        moment.copy_(updated)


def same_weights_in_any_layout(trainer):
    for part in trainer.model_parts:
        for name, weight in part.named_parameters():
            seeded = torch.Generator().manual_seed(zlib.crc32(canonical_fqn(name).encode()))
            whole = torch.randn(weight.shape, generator=seeded) * 0.05 + ("norm" in name)
            weight.data.copy_(
                distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)
            )


def train(folder, rank, ranks, arguments):
    init_logger()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    config = stand_ins.configure(folder, arguments)
    if hybrid := sys.modules.get("torchtitan.models.qwen3_5.model"):
        stand_ins.replace(hybrid, _fla_chunk_gated_delta_rule=delta_rule)
        stand_ins.replace(
            hybrid.GatedDeltaNet, _causal_conv=lambda _, x, conv, *__: x * conv.weight.sum((1, 2))
        )
    config.training.steps, config.lr_scheduler.warmup_steps = STEPS, 0
    trainer, logged = config.build(), []
    same_weights_in_any_layout(trainer)
    for module in (each for part in trainer.model_parts for each in part.modules()):
        if isinstance(module, FSDPModule):  # gloo cannot multiply as it sums, and the factor is 1
            module.set_force_sum_reduction_for_comms(True)
    log = trainer.metrics_processor.log
    trainer.metrics_processor.log = lambda *row, **more: (logged.append(row), log(*row, **more))
    trainer.train()
    if getattr(trainer, "pp_has_last_stage", True):
        wrapped = [
            hasattr(each, "checkpoint_fn") for part in trainer.model_parts for each in part.layers.values()
        ]
        answer = {
            "losses": [row[1] for row in logged],
            "norms": [row[3] for row in logged],
            "recomputed": sum(wrapped),
        }
        (folder / f"answer-{rank}").write_text(json.dumps(answer))
        (folder / f"answer-{rank}").replace(folder / "answer.json")
    dist.barrier()


def start_rank(folder, *details):
    if child := os.fork():
        return child
    status = 1
    try:
        signal.alarm(PATIENCE_S)
        os.chdir(folder)
        output = os.open(folder / "log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for stream in (1, 2):
            os.dup2(output, stream)
        train(folder, *details)
        status = 0
    except BaseException:
        (folder / "failure.txt").write_text(traceback.format_exc(limit=-8))
    finally:
        sys.stdout.flush()
        os._exit(status)


def run(folder):
    ranks, arguments = stand_ins.launch_of(folder)
    running = {start_rank(folder, rank, ranks, arguments) for rank in range(ranks)}
    while running:
        child, status = os.wait()
        running.discard(child)
        if status:
            failure = folder / "failure.txt"
            reason = failure.read_text() if failure.exists() else f"wait status {status}"
            for other in running:
                os.kill(other, signal.SIGKILL)
                os.waitpid(other, 0)
            (folder / "answer.json").write_text(json.dumps({"refused": reason}))
            return


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
runpy.run_path(str(SOURCE / "engine" / "gloo.py"))["use_one_worker"]()
torch._dynamo.register_backend(torch._dynamo.lookup_backend("aot_eager"), name=stand_ins.BACKEND)
stand_ins.replace(attention.FlexAttention, _compiled_flex_attn=flex)
stand_ins.replace(fsdp, CPUOffloadPolicy=lambda: CPUOffloadPolicy(pin_memory=False))
stand_ins.replace(torch, _fused_adamw_=adamw)
stand_ins.replace(
    import_module("torchtitan.trainer"), time=SimpleNamespace(**vars(import_module("time")) | {"sleep": abs})
)
stand_ins.replace(import_module("torchtitan.distributed.utils"), set_pg_timeouts=lambda **_: None)
for each in sys.argv[1:]:
    run(Path(each).resolve())
