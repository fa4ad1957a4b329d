import os
import shutil
import tempfile
from pathlib import Path

import allstep
import pytest
import support.standin  # noqa: F401
import torch


def pytest_collection_modifyitems(items):
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        items[:] = [item for item in items if not item.get_closest_marker("several_ranks")]


@pytest.fixture(scope="session")
def group():
    return allstep.Group.from_environment()


@pytest.fixture(scope="session")
def device(group):
    """The environment chooses it."""
    torch.backends.cudnn.allow_tf32 = False
    return group.device


@pytest.fixture(scope="session")
def cpu_group():
    """For what only shared memory does."""
    return allstep.Group.from_environment(device="cpu")


@pytest.fixture(autouse=True)
def same_seed():
    torch.manual_seed(0)


@pytest.fixture
def folder(group):
    path = Path(allstep.broadcast(group, tempfile.mkdtemp() if group.rank == 0 else None))
    yield path
    group.barrier()
    if group.rank == 0:
        shutil.rmtree(path)


@pytest.fixture
def uneven(group):
    """This rank's rows of a batch: rank r has r + 1 of them."""
    first = sum(range(group.rank + 1))
    return slice(first, first + group.rank + 1)


@pytest.fixture
def rows(group):
    """How many rows the uneven shares add up to."""
    return sum(range(group.size + 1))
