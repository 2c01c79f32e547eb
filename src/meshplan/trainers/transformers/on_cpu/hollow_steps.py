# mypy: disable-error-code="import-not-found, no-untyped-call, name-defined"
"""Two steps of an export at full size, as its first rank, on hollow tensors and a fake process group."""

import json
import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import export_on_cpu
import gpu_kernels
import torch
import transformers
import trl.trainer.sft_trainer
from hollow import Hollow
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

_MICROBATCHES = 2  # a second one finds the first one's gradients, and a third finds nothing new


def _stand_in_for_weights(script: dict[str, Any]) -> None:
    """`from_pretrained` loads, quantises and splits a checkpoint that is in no file."""
    checkpoint: dict[str, Any] = {}

    def hollow_weights(config_name: str, output_dir: str) -> str:
        with torch.device("meta"):
            config = transformers.AutoConfig.from_pretrained(config_name)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tensors = model.state_dict()
        names = [
            *dict(model.named_parameters()),
            *(name for name, _ in model.named_buffers() if name in tensors),
        ]
        weights = {name: torch.empty_like(tensors[name], device="cpu") for name in names}
        checkpoint.update(
            kind=type(model), config=transformers.AutoConfig.from_pretrained(config_name), weights=weights
        )
        return config_name

    def load(_: str, **keywords: Any) -> Any:
        if keywords["attn_implementation"] not in ("sdpa", "eager"):
            keywords["attn_implementation"] = gpu_kernels.FUSED_ATTENTION
        keywords["dtype"] = getattr(torch, keywords["dtype"])
        return checkpoint["kind"].from_pretrained(
            None, config=checkpoint["config"], state_dict=checkpoint.pop("weights"), **keywords
        )

    script["random_weights"], trl.trainer.sft_trainer.create_model_from_path = hollow_weights, load


def _offloading(model: Any) -> Any:
    """As TRL's: what the layers save waits on the host, but not their weights or what the head saves."""
    weights = {id(each.untyped_storage()) for each in model.parameters() if type(each) is torch.nn.Parameter}
    in_head: list[bool] = []

    def send(tensor: torch.Tensor) -> Any:
        stays = in_head or isinstance(tensor, torch.nn.Parameter) or id(tensor.untyped_storage()) in weights
        if stays or not tensor.is_floating_point() or (tensor._base is not None and tensor._base.is_leaf):
            return tensor
        return tensor.shape, tensor.dtype

    def fetch(sent: Any) -> Any:
        return sent if isinstance(sent, torch.Tensor) else torch.empty(sent[0], dtype=sent[1])

    model.get_output_embeddings().register_forward_pre_hook(lambda *_: in_head.append(True))
    model.get_output_embeddings().register_forward_hook(lambda *_: in_head.clear())
    return torch.autograd.graph.saved_tensors_hooks(send, fetch)


def _let_ddp_use_a_fake_group() -> None:
    """Its collectives return nothing."""
    start = DistributedDataParallel.__init__

    def keep(state: None, bucket: torch.distributed.GradBucket) -> torch.futures.Future[torch.Tensor]:
        done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    def start_with_hook(model: DistributedDataParallel, *arguments: Any, **keywords: Any) -> None:
        start(model, *arguments, **keywords)
        model.register_comm_hook(None, keep)

    patch.object(DistributedDataParallel, "__init__", start_with_hook).start()
    patch("torch.nn.parallel.distributed._verify_param_shape_across_processes").start()


def _uncounted(job: dict[str, Any]) -> str:
    offloads_state = set(job["recipe"].get("offload", ())) - {"activations"}
    remarks = {
        " Offloaded state is counted too, as a CPU cannot tell it apart.": offloads_state,
        " The experts ran without Liger's kernel.": job["model"].get("moe")
        and job["recipe"].get("fused_kernels"),
        " It ran without torch.compile.": job["stack"].get("compile"),
        " The keys and values of other context-parallel ranks are left out.": job["layout"].get("cp", 1) > 1,
    }
    return "".join(remark for remark, applies in remarks.items() if applies)


def rehearse(export: Path, on_progress: Callable[[str], None], meter: Any = None) -> dict[str, Any]:
    job, meter = json.loads((export / "job.json").read_text(encoding="utf-8")), meter or Hollow()
    if not (export / "config.json").exists():
        return {"refused": "This model's config.json is only on the Hub, and rehearsals are offline."}
    words, ranks = export_on_cpu.script_arguments(export, {"MODEL": "", "STEPS": "2"})
    accumulation = min(int(words[words.index("--gradient_accumulation_steps") + 1]), _MICROBATCHES)
    words += ["--gradient_accumulation_steps", str(accumulation), "--torch_compile", "false"]
    words += ["--save_strategy", "no", "--disable_tqdm", "true", "--output_dir", str(export / "output")]
    if "--deepspeed" in words:
        import_module("deepspeed.comm.torch")  # so that it too passes for a GPU's
        config = json.loads(Path(words[words.index("--deepspeed") + 1]).read_text(encoding="utf-8"))
        config |= {"train_batch_size": "auto", "gradient_accumulation_steps": "auto"}
        words += ["--deepspeed", json.dumps(config)]
    if "--use_liger_kernel" in words:
        gpu_kernels.import_liger_without_triton()
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # other threads would do their arithmetic
    export_on_cpu.pass_for_a_gpu(0, ranks, "fake", FakeStore())
    gpu_kernels.install()
    _let_ddp_use_a_fake_group()
    trl.trainer.sft_trainer.get_act_offloading_ctx_manager = lambda model: _offloading(model)
    script = export_on_cpu.script_of(export)
    _stand_in_for_weights(script)

    class Steps(transformers.TrainerCallback):
        def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            on_progress(f"step {state.global_step + 1} of 2")
            if state.global_step == 0:  # until now the host's copy of the model was among the tensors
                meter.peak_bytes = meter.live_bytes

    with meter.counting():
        on_progress("building the model")
        trainer = script["build_trainer"](words)
        trained = sum(
            getattr(each, "ds_numel", None) or each.numel()
            for each in trainer.model.parameters()
            if each.requires_grad
        )
        if job["model"].get("moe"):  # Liger's kernel for experts takes its sizes from the routing
            trainer.args.liger_kernel_config["swiglu"] = False
        trainer.add_callback(Steps())
        trainer.train()
    return {
        "peak_bytes": meter.peak_bytes,
        "trained_params": trained,
        "basis": "Tensors alive on the first rank over two steps of the exported script, without the scratch "
        f"memory of GPU kernels.{_uncounted(job)}",
    }
