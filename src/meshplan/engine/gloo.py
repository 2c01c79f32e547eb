"""One worker thread for each gloo group.

In torch 2.13, a group's two workers can corrupt the heap when they finish collectives at the same moment.
`init_process_group` passes no options to gloo, so its constructor is replaced.
"""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_Gloo: Any = dist.ProcessGroupGloo
_construct = _Gloo.__init__


def _with_one_worker(self: Any, store: object, rank: int, size: int, timeout: timedelta, **more: Any) -> None:
    interfaces = filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
    devices = [_Gloo.create_device(interface=name) for name in interfaces]
    options = _Gloo._Options()
    options._devices = devices or [_Gloo.create_default_device()]
    options._timeout, options._threads = timeout, 1
    for name, value in more.items():  # torch 2.14 passes enable_reconfigure, which is also an option's name
        setattr(options, name, value)
    _construct(self, store, rank, size, options)


def use_one_worker() -> None:
    """For the groups that this process makes from now on."""
    _Gloo.__init__ = _with_one_worker
