"""What the probes share. Each runs in its trainer's environment, and reports what that trainer understood."""

import contextlib
import io
import json
import os
import sys
import traceback
from pathlib import Path


def serve(probe):
    """Answer each case in the file of the first argument, into the file of the second."""
    source, target = map(Path, sys.argv[1:3])
    answers, clean = [], dict(os.environ)
    for case in json.loads(source.read_text()):
        os.environ.update(case["environment"])
        printed = io.StringIO()
        try:
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                answers.append(probe(case["arguments"]))
        except (Exception, SystemExit):
            answers.append({"refused": traceback.format_exc(limit=-4) + printed.getvalue()[-600:]})
        os.environ.clear()
        os.environ.update(clean)
    target.write_text(json.dumps(answers))


def torchrun(arguments):
    """The world size and the program's own arguments, by torchrun's parser. Nothing is started."""
    from torch.distributed.run import get_args_parser

    parsed = get_args_parser().parse_args(arguments)
    return int(parsed.nnodes) * int(parsed.nproc_per_node), parsed.training_script_args


@contextlib.contextmanager
def fake_world(size, rank=0):
    """A process group without peers or sockets."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()
