import os
from importlib import import_module

import pytest
import torch
from fasteners import InterProcessLock
from helpers import Project, seeded, write_trees
from hypothesis import settings

# mmengine's yapf writes a cache non-atomically on its first import, which must precede the parallel workers.
import_module("mmengine")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
# Test processes run side by side, and results must not depend on the number of threads.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Only the test files that tools/benchmarks/check_device.py names are meant for a GPU.
os.environ.setdefault("ADANEC_DEVICE", "cpu")


def create_once(factory, name, make):
    """A directory that `make` fills once for all test processes."""
    base = factory.getbasetemp()
    directory = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with InterProcessLock(f"{directory}.lock"):
        if not (directory / ".done").exists():
            directory.mkdir(exist_ok=True)
            make(directory)
            (directory / ".done").touch()
    return directory


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Seeded stand-ins for the published checkpoints, in their authors' formats."""

    def make(directory):
        for name, contents in seeded.checkpoints().items():
            torch.save(contents, directory / name, _use_new_zipfile_serialization=name.startswith("adanec"))

    return create_once(tmp_path_factory, "published", make)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return create_once(tmp_path_factory, "data", write_trees)


@pytest.fixture
def project(tmp_path, data):
    return Project(tmp_path, data)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, data):
    """A project with a finished joint network, three experts and their router."""
    directory = create_once(
        tmp_path_factory, "trained", lambda directory: Project(directory, data).run("pipeline", "whole")
    )
    return Project(directory, data)
