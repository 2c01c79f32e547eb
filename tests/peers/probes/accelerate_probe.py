import os
from types import SimpleNamespace

from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.commands import launch
from accelerate.utils import launch as environments
from probing import fake_world, script_arguments, serve

environments.is_port_in_use = lambda port: False  # it would otherwise try to connect
environments.is_fp8_available = lambda: True


def probe(arguments):
    args, *_ = launch._validate_launch_command(launch.launch_command_parser().parse_args(arguments[1:]))
    script, world = script_arguments(args.training_script_args), args.num_processes
    os.environ.update(environments.prepare_multi_gpu_env(args))
    answer = {"dp": world, "tp": 1, "cp": 1, "shard": 1, "zero": 0}
    checkpointing = script.gradient_checkpointing
    if args.use_fsdp:
        plugin, sizes = FullyShardedDataParallelPlugin(), ParallelismConfig()
        accelerator = {
            "multi_device": True,
            "num_processes": world,
            "is_fsdp2": True,
            "is_main_process": False,
        }
        sizes._validate_accelerator(SimpleNamespace(**accelerator))
        with fake_world(world):
            assert sizes.build_device_mesh("cpu").size() == world
        checkpointing = plugin.activation_checkpointing
        answer = {
            "dp": sizes.dp_replicate_size * sizes.dp_shard_size,
            "tp": sizes.tp_size,
            "cp": sizes.cp_size,
            "shard": sizes.dp_shard_size,
            "zero": 3 if plugin.reshard_after_forward else 2,
        }
    return answer | {
        "chips": world,
        "micro_batch": script.per_device_train_batch_size,
        "global_batch": script.per_device_train_batch_size
        * script.gradient_accumulation_steps
        * answer["dp"],
        "seq_len": script.block_size,
        "recompute": "full" if checkpointing else "none",
        "precision": os.environ["ACCELERATE_MIXED_PRECISION"].replace("no", "fp32"),
    }


serve(probe)
