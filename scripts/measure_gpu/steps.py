"""A few training steps of one job, on random weights and tokens. Each job has a process of its own."""

import logging
import time
from collections.abc import Callable
from itertools import pairwise
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshplan.engine.launch import Report
from meshplan.engine.trainer import Trainer
from meshplan.formatting import GIB
from meshplan.spec.job import Job, Measured
from meshplan.trainers.transformers.model_config import config_of
from meshplan.trainers.transformers.write import script_settings

WARM_UP_STEPS = 2  # the second is the first to hold the optimizer's state throughout
TIMED_STEPS = 3
_STEPS = WARM_UP_STEPS + TIMED_STEPS
_LEARNING_RATE = 1e-5
_OUT_OF_MEMORY = "out of memory", "ALLOC_FAILED"  # as torch and CUDA say it, and as cuBLAS does
# The options of an export that transformers' own Trainer takes.
_TRAINER_OPTIONS = (
    *("per_device_train_batch_size", "gradient_accumulation_steps"),
    *("bf16", "optim", "activation_checkpointing"),
)


def measure(job: Job, device: torch.device, _: Report) -> Measured:
    """A CPU has no allocator to read or to exhaust, so it gives only a step time."""
    on_gpu, ends = device.type == "cuda", list[float]()

    def end_step() -> None:
        if on_gpu:
            torch.cuda.synchronize()
        ends.append(time.perf_counter())

    torch.manual_seed(0)
    train = _train_transformers if job.stack.framework == "transformers" else _train_engine
    try:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # torch's own choice varies with the card
            train(job, device, end_step)
    except RuntimeError as error:
        if any(words in str(error) for words in _OUT_OF_MEMORY):
            return Measured(oom=True)
        raise
    step_time = median(end - start for start, end in pairwise(ends[WARM_UP_STEPS - 1 :]))
    if not on_gpu:
        return Measured(step_time_s=step_time)
    peak = torch.cuda.max_memory_allocated() / GIB
    return Measured(step_time_s=step_time, peak_memory_gib=peak, memory_kind="allocated", oom=False)


def _random_tokens(job: Job, length: int) -> Tensor:
    return torch.randint(job.model.vocab, (_STEPS * job.workload.global_batch, length))


def _train_engine(job: Job, device: torch.device, end_step: Callable[[], None]) -> None:
    """Unlike `meshplan run`, this also tries a job that is not expected to fit."""
    trainer = Trainer(job, device, balanced=job.recipe.routing == "balanced")
    trainer.allocate()
    for chunk in trainer.chunks:
        chunk.initialise(seed=0)
    for step, batch in enumerate(_random_tokens(job, job.workload.seq_len + 1).chunk(_STEPS)):
        trainer.update(step, _LEARNING_RATE, trainer.backward(*trainer.our_share(batch)))
        end_step()


def _train_transformers(job: Job, device: torch.device, end_step: Callable[[], None]) -> None:
    import transformers

    class StepClock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            end_step()

    transformers.logging.set_verbosity(logging.ERROR)
    settings: dict[str, Any] = dict(script_settings(job))
    with TemporaryDirectory(prefix="meshplan-") as folder:
        arguments = transformers.TrainingArguments(
            output_dir=folder,
            max_steps=_STEPS,
            learning_rate=_LEARNING_RATE,
            use_cpu=device.type == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **{name: settings[name] for name in _TRAINER_OPTIONS},
        )
        sequences: Any = [
            {"input_ids": each, "labels": each} for each in _random_tokens(job, job.workload.seq_len)
        ]
        trainer = transformers.Trainer(
            _random_model(job, settings, device), arguments, train_dataset=sequences, callbacks=[StepClock()]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def _random_model(job: Job, settings: dict[str, Any], device: torch.device) -> Any:
    import transformers

    shape = config_of(job.model, job.workload.seq_len)
    assert shape, f"transformers has no {job.model.name}"
    keys: dict[str, Any] = shape | {"use_cache": False}
    config = transformers.AutoConfig.for_model(**keys)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            config, dtype=getattr(torch, settings["dtype"]), attn_implementation="sdpa"
        )
    if job.recipe.lora is None:
        return model
    import peft  # type: ignore[import-not-found, unused-ignore]

    targets = list(settings["lora_target_modules"])
    adapters = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings["lora_r"],
        lora_alpha=settings["lora_alpha"],
        lora_dropout=settings["lora_dropout"],
        target_modules=targets[0] if len(targets) == 1 else targets,  # "all-linear" must stand alone
    )
    return peft.get_peft_model(model, adapters)
