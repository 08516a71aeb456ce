"""The process group for data-parallel pretraining, started either by torchrun or by `train.devices`.

Run as a module, it is the entry point of a worker process: `RUN_PATH START_FROM INIT_METHOD`.
"""

import itertools
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed

from autorisk import ranks
from autorisk.artifacts.model_artifacts import ModelArtifacts
from autorisk.artifacts.run_directory import RunDirectory
from autorisk.config import TrainSettings
from autorisk.data.event_store import DiskEventStore
from autorisk.errors import InputError
from autorisk.training.pretrain import pretrain
from autorisk.utils.devices import select_device
from autorisk.utils.temporary_directory import create_temporary_directory

# Workers may wait long for rank 0 to prepare the data, but a deadlock in training must be detected soon.
_PREPARATION_TIMEOUT = timedelta(days=7)
_TRAINING_TIMEOUT = timedelta(minutes=30)
_TORCHRUN_INIT_METHOD = "env://"

# Numbers the key prefixes in torchrun's store, which outlives a run if one script trains several.
_run_counter = itertools.count()


@contextmanager
def run_as_main_process(settings: TrainSettings, run_path: Path, start_from: Path | None) -> Iterator[None]:
    """Run the block as rank 0, starting workers if `settings.devices` asks for several.

    Enter it after the data is prepared. The workers start training on entry, and exit when the block ends.

    Args:
        settings: The run's `train` settings.
        run_path: The run directory, from which the workers read the config and the store.
        start_from: The run to warm-start from, if any.
    """
    with ExitStack() as stack:
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            stack.enter_context(_join_process_group(_TORCHRUN_INIT_METHOD, settings.device))
        elif settings.devices > 1:
            init_method = stack.enter_context(_launch_workers(settings, run_path, start_from))
            stack.enter_context(_join_process_group(init_method, settings.device))
        yield


def run_worker(
    run_directory: RunDirectory, start_from: str | os.PathLike[str] | None, init_method: str = _TORCHRUN_INIT_METHOD
) -> None:
    """Pretrain as a rank other than 0, which reads what rank 0 prepared and writes no files."""
    config = run_directory.read_config()
    with _join_process_group(init_method, config.train.device):
        store = DiskEventStore(run_directory.store_directory)
        previous_model = ModelArtifacts(start_from) if start_from else None
        pretrain(config, store, run_directory, previous_model)


@contextmanager
def _join_process_group(init_method: str, device_name: str) -> Iterator[None]:
    """Initialize the default process group once rank 0 has joined, and destroy it once all ranks leave the block."""
    backend = "cpu:gloo,cuda:nccl" if select_device(device_name).type == "cuda" else "gloo"
    rank = int(os.environ["RANK"])
    world_size = int(os.environ["WORLD_SIZE"])
    shared_store, _, _ = next(distributed.rendezvous(init_method, rank, world_size, timeout=_PREPARATION_TIMEOUT))
    key_prefix = f"run {next(_run_counter)}" if init_method == _TORCHRUN_INIT_METHOD else ""
    store = distributed.PrefixStore(key_prefix, shared_store)
    if rank == 0:
        store.set("prepared", "")
    store.wait(["prepared"], _PREPARATION_TIMEOUT)
    store.set_timeout(_TRAINING_TIMEOUT)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=_TRAINING_TIMEOUT)
    try:
        with _preserve_environment():  # Lightning's DDP strategy exports variables.
            yield
        ranks.all_reduce_sum(torch.zeros(1))  # A barrier that needs no CUDA device.
    finally:
        distributed.destroy_process_group()


@contextmanager
def _launch_workers(settings: TrainSettings, run_path: Path, start_from: Path | None) -> Iterator[str]:
    """Start the ranks from 1 upwards, configure this process as rank 0, and yield the group's init method.

    Lightning's launcher is not used, because it would rerun the user's script and does not work in a notebook.
    """
    if select_device(settings.device).type == "cuda" and settings.devices > torch.cuda.device_count():
        raise InputError(f"train.devices: is {settings.devices}, but only {torch.cuda.device_count()} GPUs are visible")
    with create_temporary_directory() as temporary_directory, _preserve_environment(), ExitStack() as cleanup:
        thread_count = torch.get_num_threads()
        cleanup.callback(torch.set_num_threads, thread_count)
        torch.set_num_threads(max(1, thread_count // settings.devices))
        os.environ.update(
            RANK="0",
            LOCAL_RANK="0",
            WORLD_SIZE=str(settings.devices),
            LOCAL_WORLD_SIZE=str(settings.devices),
            GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
            OMP_NUM_THREADS=str(torch.get_num_threads()),
        )
        init_method = f"file://{temporary_directory}/rendezvous"
        command = [sys.executable, "-P", "-m", __name__, str(run_path), str(start_from or ""), init_method]
        workers = []
        for rank in range(1, settings.devices):
            environment = {**os.environ, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            # In a new session, a worker does not receive the terminal's SIGINT. Rank 0 coordinates the shutdown.
            worker = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, start_new_session=True)
            cleanup.enter_context(worker)
            cleanup.callback(worker.kill)
            workers.append(worker)
        if not all(worker.stdout and worker.stdout.readline() for worker in workers):
            raise InputError("train.devices: a worker process failed to start; see its error above")
        yield init_method


@contextmanager
def _preserve_environment() -> Iterator[None]:
    """Undo the block's changes to `os.environ`."""
    previous_environment = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - previous_environment.keys():
            del os.environ[name]
        os.environ.update(previous_environment)


def main() -> None:
    """Run a worker that `_launch_workers` started."""
    run_path, start_from, init_method = sys.argv[1:]
    print("ready", flush=True)
    sys.stdout = sys.stderr  # Rank 0 reads only the first line, so further output could fill the pipe.
    with suppress(KeyboardInterrupt):
        run_worker(RunDirectory(run_path), start_from, init_method)


if __name__ == "__main__":
    main()
