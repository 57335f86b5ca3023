"""Real multi-process runs. Ranks are slow to start, so one launch runs many cases."""

import faulthandler
import gc
import importlib
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_CASE_SECONDS = 400


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def start_torchrun(ranks, *command, cwd=ROOT, env=None):
    env = {**os.environ, "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port()), **(env or {})}
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}", *map(str, command)]
    with subprocess.Popen(
        launcher, cwd=cwd, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as job:
        try:
            yield job
        except subprocess.TimeoutExpired:
            job.terminate()  # torchrun then ends its ranks
            raise AssertionError(f"timed out:\n{job.communicate()[0][-6000:]}") from None
        finally:
            job.terminate()


def torchrun(ranks, *command, timeout=900, **options):
    with start_torchrun(ranks, *command, **options) as job:
        output = job.communicate(timeout=timeout)[0]
    return job.returncode, output


def on_ranks(ranks, cases):
    """Run each `name: (function, *arguments)` on every rank. Returns `name: [each rank's result]`."""
    with tempfile.TemporaryDirectory() as folder:
        calls = {name: (function.__module__, function.__name__, rest) for name, (function, *rest) in cases.items()}
        Path(folder, "cases").write_bytes(pickle.dumps(calls))
        job = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GROUP_RANK": 0, "OMP_NUM_THREADS": 1}
        job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        env = os.environ | {name: str(value) for name, value in job.items()}
        done = subprocess.run(
            [sys.executable, "-m", __name__, folder], cwd=ROOT, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-8000:]
        results = [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]
    return {name: [result[name] for result in results] for name in cases}


def on_demand(plan):
    """From `key: (ranks, function, *arguments)`, a function that gives each rank's result of a case.

    The first use of a world size runs all of its cases, in order.
    """
    launches = {}

    def get(*key):
        ranks = plan[key][0]
        if ranks not in launches:
            launches[ranks] = None  # a launch that fails is not repeated for each of its tests
            mine = {key: case[1:] for key, case in plan.items() if case[0] == ranks}
            launches[ranks] = on_ranks(ranks, mine) if ranks > 1 else {k: [f(*a)] for k, (f, *a) in mine.items()}
        assert launches[ranks], f"the launch of {ranks} ranks failed; see the first failure"
        return launches[ranks][key]

    return get


def _work(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    results = {}
    for name, (module, function, arguments) in pickle.loads((folder / "cases").read_bytes()).items():
        faulthandler.dump_traceback_later(_CASE_SECONDS, exit=True)
        try:
            results[name] = getattr(importlib.import_module(module), function)(*arguments)
        except Exception as error:
            error.add_note(f"in case {name}")
            raise
    (folder / str(rank)).write_bytes(pickle.dumps(results))


def _start(folder):
    """CPU ranks are forked once all is imported and composed. CUDA does not survive a fork."""
    gc.disable()
    from torch.multiprocessing import start_processes

    from tests.support.settings import compose_ahead

    for module, _, arguments in pickle.loads((folder / "cases").read_bytes()).values():
        importlib.import_module(module)
        compose_ahead(arguments)
    gc.freeze()
    gc.enable()
    method = "fork" if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else "spawn"
    start_processes(_work, (folder,), int(os.environ["WORLD_SIZE"]), start_method=method)


if __name__ == "__main__":
    _start(Path(sys.argv[1]))
