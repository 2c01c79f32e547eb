"""How many chips a script takes, and which of its commands is the launch. The manuals give the counts."""

import pytest
from handoff.launches import GPT, launch

from meshplan.errors import InputError

TRAIN = f"pretrain_gpt.py {GPT}"
FOUR_NODES = "#!/bin/bash\n#SBATCH -N 4\n#SBATCH --gpus-per-node=8\n"
FILES = {
    "hosts": "# ours\na slots=8\nb slots=8\n#c slots=8\n",
    "job.sbatch": f"{FOUR_NODES}srun torchrun --nnodes $SLURM_NNODES --nproc_per_node ${{G:-8}} {TRAIN}",
    "inner.sh": f"python {TRAIN} --tensor-model-parallel-size ${{TP:-1}}",
}


@pytest.mark.parametrize(
    ("script", "chips"),
    [
        (f"{FOUR_NODES}set -e\n#SBATCH -N 16\nsrun python {TRAIN}", 32),
        (f"{FOUR_NODES}##SBATCH -N 16\n  #SBATCH -N 8\n# SBATCH -N 2\nsrun python {TRAIN}", 32),
        (f"{FOUR_NODES}#SBATCH --ntasks-per-node=4\nsrun python {TRAIN}", 16),
        (f"{FOUR_NODES}srun -N 2 python {TRAIN}", 16),
        (f"{FOUR_NODES}srun torchrun --nproc_per_node 8 {TRAIN}", 8),
        (f"{FOUR_NODES}srun torchrun --nnodes $(nodes) --nproc_per_node gpu {TRAIN}", 32),
        (f"{FOUR_NODES}srun bash -c 'torchrun --nnodes $SLURM_NNODES --nproc_per_node 4 {TRAIN}'", 16),
        (f"#SBATCH --nodes=2 --gres=nvme:1,gpu:a100:4\nsrun python {TRAIN}", 8),
        (f"#SBATCH --ntasks=16 --gpus-per-task=1\nsrun python {TRAIN}", 16),
        (f"#SBATCH -N2 -G 16\nsrun python {TRAIN}", 16),
        ("srun -N 2 -n 16 \\\n bash inner.sh", 16),
        ("sbatch job.sbatch", 32),
        ("sbatch --nodes 2 --export=ALL,G=4 job.sbatch", 8),
        (f"N=2\nsbatch <<EOF\n#!/bin/bash\n#SBATCH -N $N --gres=gpu:8\nsrun python {TRAIN}\nEOF", 16),
        (f"mpirun -np 32 -N 8 python {TRAIN}", 32),
        (f"mpirun -H a:8,b:8 python {TRAIN}", 16),
        (f"mpirun --hostfile hosts --map-by ppr:4:node python {TRAIN}", 8),
        (f"mpirun -np 2 -npernode 1 torchrun --nnodes 2 --nproc_per_node 8 {TRAIN}", 16),
        (f"deepspeed --hostfile hosts {TRAIN}", 16),
        (f"deepspeed --hostfile=hosts --num_gpus 4 {TRAIN}", 8),
        (f"deepspeed --include a:0,1@b:2,3 {TRAIN}", 4),
        (f"CUDA_VISIBLE_DEVICES=4,5 deepspeed {TRAIN}", 2),
        (f"CUDA_VISIBLE_DEVICES=3 python {TRAIN}", 1),
        (f"export PET_NNODES=4 PET_NPROC_PER_NODE=8\ntorchrun {TRAIN}", 32),
        (f"CUDA_VISIBLE_DEVICES=0,1,2,3 accelerate launch {TRAIN}", 4),
        (f'ssh $HOST "cd work && torchrun --nnodes 2 --nproc_per_node 8 {TRAIN}"', 16),
        (f"{FOUR_NODES}srun --output logs/tune python {TRAIN}", 32),
    ],
)
def test_the_number_of_chips(script, chips):
    assert launch(script, files=FILES).job.cluster.chips == chips


@pytest.mark.parametrize(
    "front",
    [
        "#SBATCH --nodes=2-4 --gpus-per-node=8\nsrun python",
        "torchrun --nnodes 1:4 --nproc_per_node 8",
        "torchrun --nproc_per_node 8 $MORE",
        "deepspeed --hostfile elsewhere --num_gpus 8",
        "mpirun -N 8 python",
    ],
)
def test_a_number_that_is_open_is_asked_for(front):
    with pytest.raises(InputError, match="Pass --chips N"):
        launch(f"{front} {TRAIN}")


def test_a_script_that_is_started_sees_only_exported_variables():
    def tp(front):
        return launch(f"{front} bash inner.sh", files=FILES, chips=8).job.layout.tp

    assert [tp("TP=2;"), tp("export TP=2;"), tp("TP=2")] == [1, 2, 2]


def test_a_command_that_the_shell_cuts_short():
    cut = launch(f"python {TRAIN} \\ \n --tensor-model-parallel-size 4", chips=8)
    assert (cut.job.layout.tp, "Line 2, from --tensor-model-parallel-size on" in cut.notes[0]) == (1, True)
    pasted = launch(f"python {TRAIN} --context-parallel-size 2".replace(" --", " \\ \n --"), chips=8)
    assert (pasted.job.layout.cp, "priced with its lines joined" in pasted.notes[0]) == (2, True)


def test_what_follows_an_exit_is_not_the_launch():
    script = f'[ -z "$DATA" ] && exit 1\npython {TRAIN}\nexit\npython {TRAIN} --context-parallel-size 2'
    assert launch(script, chips=8).job.layout.cp == 1


def test_a_choice_between_different_jobs_is_never_guessed():
    sweep = f"for T in 1 2 4; do python {TRAIN} --tensor-model-parallel-size $T; done"
    with pytest.raises(InputError, match="--set T=VALUE"):
        launch(sweep, chips=8)
    assert launch(sweep, chips=8, variables={"T": "2"}).job.layout.tp == 2
    assert launch(f"for S in 1 2; do python {TRAIN} --seed $S; done", chips=8).unseen == ()
    either = f"if [ -f x ]; then python {TRAIN}\nelse python {TRAIN} --context-parallel-size 2; fi"
    assert "line 2 was read, and not line 1" in launch(either, chips=8).unseen[0]


@pytest.mark.parametrize(
    "after",
    [
        f"torchrun --nproc_per_node 1 tasks/main.py --task LAMBADA {GPT}",
        f"torchrun --nproc_per_node 1 {TRAIN} --skip-train",
        f"python tools/run_eval.py {GPT}",
        "accelerate launch --num_processes 1 -m lm_eval --model hf",
        "python3 -m MaxText.decode base.yml per_device_batch_size=1",
    ],
)
def test_an_evaluation_after_training_is_not_the_launch(after):
    assert launch(f"torchrun --nproc_per_node 8 {TRAIN}\n{after}").job.cluster.chips == 8


@pytest.mark.parametrize(
    ("words", "unseen"),
    [
        ("--lr 1e-4 $RECOMPUTE", ("$RECOMPUTE",)),
        ("--save $DIR $(cat more.txt)", ("$(…)",)),
        ("--save $DIR --data-path 0.5 $WIKI 0.5 $BOOKS", ()),
    ],
)
def test_an_unknown_word_beyond_an_options_value_may_hold_options(words, unseen):
    assert launch(f"python {TRAIN} {words}", chips=8).unseen == unseen
