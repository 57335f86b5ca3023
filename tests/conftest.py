import gc
import os
from pathlib import Path

import pytest

from tests.support import models

# Workers take whole files, in order. These start first, so that no worker is left with a long one at the end.
LONGEST_FILES = [
    *("layouts", "resume", "families", "scale", "examples", "kernels", "vision", "verl", "ppo", "tasks"),
    *("train", "multirun"),
    *("nccl", "recipes", "memory", "training", "benchmark", "host_syncs"),
]


def pytest_configure(config):
    if not config.getoption("markexpr").startswith("gpu"):  # the main suite is the same on every machine
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from tests.support import gpu  # it asks for the GPUs

    gpu.skip_tracing_if_simulated()


def pytest_collection_modifyitems(items):
    order = {f"test_{name}": place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: order.get(item.path.stem, len(order)))
    gc.freeze()  # else every full collection walks all that torch, Megatron and Transformers have imported


def pytest_unconfigure():
    gc.unfreeze()  # else Triton reports its objects as leaks


@pytest.fixture(scope="session")
def shared_data():
    if "MEGARLHF_TEST_DATA" not in os.environ:
        pytest.skip("MEGARLHF_TEST_DATA is not set")
    return Path(os.environ["MEGARLHF_TEST_DATA"])


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """A folder with each of the small models, a data file and a reward function."""
    return models.build_zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def tokenizer():
    return models.make_tokenizer()
