"""`kill_worker.py MOMENT CHANCE ...` runs `chexds train ...`, and rank 0 gets SIGKILL in that kind of moment.

CHANCE, from 0 to 1, chooses which of them, and how far into it.
"""

import itertools
import os
import signal
import sys
import threading
from pathlib import Path

from chexds import train
from chexds.training import loop, range_test
from chexds.training.progress import Progress

moment, chance = sys.argv[1], float(sys.argv[2])


def kill():
    print(f"killing at {moment}", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def at_call(owner, name, calls, act, wanted=lambda *_: True):
    """Call `act` with the arguments of one of the next `calls` calls."""
    real, counter = getattr(owner, name), itertools.count()

    def watched(*arguments):
        if wanted(*arguments) and next(counter) == int(chance * calls):
            act(*arguments)
        return real(*arguments)

    setattr(owner, name, watched)


def write_a_part(path, content, write=Path.write_bytes):
    write(path, content[: int(chance * 1000 % 1 * len(content))])
    kill()


def soon(*_):
    threading.Timer(chance * 1000 % 1 / 100, kill).start()


if os.environ.get("RANK", "0") == "0":
    if moment == "checkpoint":
        at_call(Path, "write_bytes", 3, write_a_part, lambda path, _: "checkpoint" in path.name)
    elif moment == "range test":
        at_call(range_test, "train_step", 30, soon)
    elif moment == "stage":
        at_call(Progress, "begin", 1, soon)
    else:
        at_call(loop, "train_step", 8, soon)
train.main(sys.argv[3:])
