"""Real training processes that end badly. The fork server of `commands` spares them the imports."""

import ctypes
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import torch.distributed as dist
from transformers import TrainerCallback

import hf_trainkit as kit
from tests.support import commands
from tests.support.curves import At
from tests.support.trainers import classifier_trainer

STEPS = 12
PRIVATE = "Dear Sam"


def fail():
    raise KeyError(PRIVATE)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def terminate_while_stuck():
    """A locked mutex keeps the main thread in C for good, as a collective does whose other rank is gone."""
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    threading.Timer(0.2, terminate).start()
    for _ in range(2):
        libc.pthread_mutex_lock(mutex)


def terminate_the_job():
    """As a scheduler does: from outside, and the loader's workers too. This group is the run's own."""
    sender = f"import os; os.killpg({os.getpid()}, {signal.SIGTERM:d})"
    subprocess.Popen([sys.executable, "-c", sender], start_new_session=True)
    time.sleep(60)


def terminate_under_a_later_handler():
    """As libraries do, it also calls the handler that it replaces."""
    before = signal.signal(signal.SIGTERM, lambda *args: print("heard", callable(before) and before(*args)))
    terminate()


def terminate_under_a_handler_for_one_time():
    before = signal.signal(signal.SIGTERM, lambda *_: signal.signal(signal.SIGTERM, before))
    terminate()


def terminate_forked_workers():
    for _ in range(5):
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        worker.start()
        worker.terminate()
        worker.join(20)
        assert worker.exitcode == -signal.SIGTERM


def terminate_and_wait_for_trainer():
    terminate()
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):  # Trainer's three seconds of grace
            thread.cancel()
            thread.function()


def wait_for_good():
    print("waiting", flush=True)
    time.sleep(600)


def train(folder, action=None, step=0, rank=0, resume=False, **arguments):
    acts = action and int(os.environ.get("RANK", 0)) == rank
    callbacks = [*kit.recommended_callbacks(), At(step, action) if acts else TrainerCallback()]
    # transformers 4 cannot load an optimizer's state on two CPUs.
    saving = {"save_strategy": "steps", "save_steps": 4, "save_only_model": True, "max_steps": STEPS}
    saving["lr_scheduler_type"] = "constant"  # A schedule that starts over on a resume is a finding.
    trainer = classifier_trainer(folder, callbacks, **saving | arguments)
    assert trainer.args.world_size == int(os.environ.get("WORLD_SIZE", 1))
    trainer.model_accepts_loss_kwargs = False  # or BERT's loss is scaled on two ranks, which is a finding
    trainer.train(resume_from_checkpoint=resume)
    if dist.is_initialized():
        dist.barrier()
    sys.exit(0)


def run(ranks, *arguments, **options):
    """Return each rank's exit code and all output."""
    training = functools.partial(train, *arguments, **options)
    if ranks == 2:
        return commands.run_two_ranks([], training)
    code, output = commands.run([], training)
    return [code], output
