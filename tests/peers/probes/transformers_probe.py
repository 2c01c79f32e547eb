"""Train exports for a few steps on gloo: python transformers_probe.py CASES ANSWERS.

Each case has an `export` folder, `variables` for launch.sh and further `arguments`. Ranks are forked after
the imports, which take longer than the training.
"""

import json
import multiprocessing
import os
import sys
import traceback
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3] / "src/meshplan/trainers/transformers/on_cpu"))

import deepspeed.comm.torch  # noqa: F401
import export_on_cpu
import peft  # noqa: F401
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor)


def observed(trainer, gradients, stepped):
    """What the libraries' own objects say of the run."""
    trained = [each for each in trainer.model.parameters() if each.requires_grad]
    optimizer = trainer.optimizer
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    updated = list(optimizer.state or stepped)  # plain SGD has no state
    moments = [each for state in optimizer.state.values() for each in state.values() if torch.is_tensor(each)]
    moment = local(max(moments, key=torch.numel)) if moments else None
    return {
        "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line],
        "trained": sum(getattr(each, "ds_numel", None) or each.numel() for each in trained),
        "updated_type": str(updated[0].dtype),
        "moment_type": moment is not None and str(getattr(moment, "codes", moment).dtype),
        "updated_here": sum(local(each).numel() for each in updated),
        "whole_gradients": gradients,
        "global_batch": trainer.get_total_train_batch_size(trainer.args),
        "engine": type(trainer.model_wrapped).__name__,
    }


def run_rank(case, words, rank, ranks):
    export = Path(case["export"])
    log = os.open(export / f"rank{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        store = torch.distributed.FileStore(str(export / "store"), ranks or 1)
        export_on_cpu.pass_for_a_gpu(rank, ranks, "gloo", store)
        trainer = export_on_cpu.script_of(export)["build_trainer"]([*words, *case["arguments"]])
        gradients, stepped = watch_gradients(trainer), watch_steps()
        trainer.train()
        answer = observed(trainer, any(gradients), stepped)
    except BaseException as error:
        traceback.print_exc()
        answer = {"refused": f"{type(error).__name__}: {error}"[:600]}
    (export / f"answer{rank}.json").write_text(json.dumps(answer))
    sys.stdout.flush()
    os._exit(1 if "refused" in answer else 0)


def watch_steps():
    """Notes the tensors that an optimizer steps. DeepSpeed's ZeRO-3 lends them to it for the step alone."""
    stepped = set()

    def note(optimizer, *_):
        stepped.update(each for group in optimizer.param_groups for each in group["params"])

    register_optimizer_step_pre_hook(note)
    return stepped


def watch_gradients(trainer):
    """Notes, between microbatches, whether FSDP has yet to make its shards of the gradients."""
    from transformers import TrainerCallback

    seen = []

    class Watch(TrainerCallback):
        def on_substep_end(self, *_, **__):
            groups = [
                group
                for module in trainer.model.modules()
                if isinstance(module, torch.distributed.fsdp.FSDPModule)
                for group in module._get_fsdp_state()._fsdp_param_groups
            ]
            shards = [each.sharded_param for group in groups for each in group.fsdp_params]
            seen.append(any(each.requires_grad and each.grad is None for each in shards))

    trainer.add_callback(Watch())
    return seen


def run_case(case):
    os.chdir(case["export"])
    words, ranks = export_on_cpu.script_arguments(Path(case["export"]), case["variables"])
    forks = multiprocessing.get_context("fork")
    children = [forks.Process(target=run_rank, args=(case, words, rank, ranks)) for rank in range(ranks or 1)]
    for child in children:
        child.start()
    waiting = list(children)
    while waiting and not any(child.exitcode for child in children):
        if not multiprocessing.connection.wait([child.sentinel for child in waiting], timeout=120):
            break
        waiting = [child for child in waiting if child.is_alive()]
    for child in children:
        child.kill()


def answer_to(case):
    process = multiprocessing.get_context("fork").Process(target=run_case, args=(case,))
    process.start()
    process.join()
    answers = [json.loads(path.read_text()) for path in sorted(Path(case["export"]).glob("answer*.json"))]
    return next((each for each in answers if "refused" in each), (answers or [{"refused": "it died"}])[0])


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps(list(map(answer_to, cases))))
