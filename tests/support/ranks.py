"""Multi-process test runs (gloo on loopback, started by a preloaded fork server) and CPU strategies for them."""

import faulthandler
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
from pathlib import Path

import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import distributed
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support.lightning_runs import DeterministicModule
from tests.support.tiny_models import Block

TIMEOUT_SECONDS = 240
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}

FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(
    [__name__, "pytest", "torch._dynamo", "evalcallbacks.integrations.lightning.plateau"]
)


def run_on_ranks(world_size, job, *arguments):
    """Return the result of `job(*arguments)` on each rank. Fail if a rank raises or times out."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        processes = [
            FORK_SERVER.Process(target=_run_rank, args=(rank, world_size, directory, job, arguments))
            for rank in range(world_size)
        ]
        for process in processes:
            process.start()
        while any(process.is_alive() for process in processes) and not any(process.exitcode for process in processes):
            time.sleep(0.05)
        exit_codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
            process.join()
        assert exit_codes == [0] * world_size, "".join(path.read_text() for path in directory.glob("*.error"))
        return [pickle.loads((directory / f"{rank}.result").read_bytes()) for rank in range(world_size)]


def _run_rank(rank, world_size, directory, job, arguments):
    os.environ.update(LOOPBACK, LOCAL_RANK=str(rank), OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    with (directory / f"{rank}.error").open("w", buffering=1) as error_file:
        os.dup2(error_file.fileno(), 2)
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True, file=error_file)
        distributed.init_process_group("gloo", f"file://{directory}/rendezvous", rank=rank, world_size=world_size)
        (directory / f"{rank}.result").write_bytes(pickle.dumps(job(*arguments)))


class FSDPOnCPU(FSDPStrategy):
    """`FSDPStrategy` without its GPU requirement."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


class FullyShardedModule(DeterministicModule):
    def configure_model(self):
        for submodule in (*self.gpt.blocks, self.gpt):
            fully_shard(submodule, mesh=self.device_mesh["data_parallel"])


class TensorParallelModule(DeterministicModule):
    def configure_model(self):
        for block in self.gpt.blocks:
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(block.mlp, self.device_mesh["tensor_parallel"], plan)


def get_strategy_options(strategy_name):
    """Return the `fit` arguments for a strategy. All ranks train on the same batch, to match a single process."""
    world_size = distributed.get_world_size()
    strategy, module = {
        "ddp": ("ddp", DeterministicModule),
        "fsdp": (FSDPOnCPU(auto_wrap_policy=ModuleWrapPolicy({Block}), state_dict_type="sharded"), DeterministicModule),
        "fsdp2": (ModelParallelStrategy(world_size, 1), FullyShardedModule),
        "tensor parallel": (ModelParallelStrategy(1, world_size), TensorParallelModule),
    }[strategy_name]
    return {"strategy": strategy, "module": module(), "devices": world_size}
