import contextlib
import gc
import inspect
import os
import sys

import numpy as np
import pytest
import torch
from speedy_cifar.lab.simulator import build

import speedy_cifar as sc
from speedy_cifar.data.sets import Data
from speedy_kernels import graphs
from tests.datasets import write_cifar
from tests.helpers import FAST, SCRIPT, written

with contextlib.suppress(ImportError):  # tests/cuda must run with pytest alone
    from hypothesis import settings

    seeded = {"derandomize": True, "database": None}
    settings.register_profile("seeded", deadline=None, max_examples=25, **seeded)
    settings.load_profile("seeded")

# Without a GPU, test_simulator.py runs these in processes that have the simulated one.
collect_ignore = [] if torch.cuda.is_available() else ["cuda"]


def pytest_collection_finish():
    gc.freeze()  # or every collection walks through all of torch


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("cuda"):
        simulated = os.environ.get("SIM")
        if simulated and item.get_closest_marker("real_gpu"):
            pytest.skip("it needs a real GPU")
        if not torch.cuda.is_available() or simulated not in (None, *marker.args):
            how = f"; try lab/simulate.py {marker.args[0]} -m pytest" if marker.args else ""
            pytest.skip(f"it needs a GPU{how}")
    if item.get_closest_marker("cifar") and not os.environ.get("CIFAR10_DIR"):
        pytest.skip("CIFAR10_DIR is not set")


@pytest.fixture(autouse=True)
def seeded_and_offline(monkeypatch):
    """No test can reach the real server, from this process or from another."""
    torch.manual_seed(0)
    monkeypatch.setenv("SPEEDY_CIFAR_MIRROR", "offline://")
    for script in (SCRIPT, FAST):
        monkeypatch.setattr(script, "MIRROR", "offline://")


@pytest.fixture
def patch(monkeypatch):
    """Replaces a name in every module of the package and the lab that has imported it."""

    def patch(name, value):
        ours = [m for key, m in sys.modules.items() if key.startswith(("speedy_cifar", "lab."))]
        holders = [m for m in ours if name in vars(m) and not inspect.ismodule(vars(m)[name])]
        assert holders, name
        for module in holders:
            monkeypatch.setattr(module, name, value)

    return patch


@pytest.fixture(scope="session")
def demo():
    return sc.load_data("demo")


@pytest.fixture(scope="session")
def tiny(demo):
    return Data(*(t[:128] for t in demo[:2]), *(t[:40] for t in demo[2:4]), demo.classes, "tiny")


@pytest.fixture(scope="session")
def tiny_file(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "tiny.npz"
    names = ("x_train", "y_train", "x_test", "y_test")
    np.savez(path, **{name: t.numpy() for name, t in zip(names, tiny[:4], strict=True)})
    return str(path)


@pytest.fixture(scope="session")
def cifar():
    return sc.load_data(os.environ["CIFAR10_DIR"])


@pytest.fixture(params=["speedy", "fast"])
def recipe(request):
    """Between them these use every piece. Tests of a recipe's own numbers take `every_recipe`."""
    return request.param


@pytest.fixture
def trained(patch):
    """The records of all that `train` makes."""
    records, real = [], sc.train

    def train(*args, **options):
        records.append((result := real(*args, **options))[1])
        return result

    patch("train", train)
    return records


@pytest.fixture
def like_cifar(demo, tmp_path):
    """A folder of 300 and 60 demo images in CIFAR-10's binary version, which main.py reads."""
    images = demo.train_images[:360].permute(0, 2, 3, 1).numpy()
    return write_cifar(tmp_path / "cifar", images, demo.train_labels[:360].numpy())


@pytest.fixture
def forget_programs():
    """For a test that changes `speedy_kernels`, or that counts what it makes and says."""

    def forget():
        torch._dynamo.reset()
        graphs.pool_of.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture
def simulator():
    if obstacle := build.obstacle():
        pytest.skip(obstacle)


MINE = """class Group(Group):
    def forward(self, x):
        return super().forward(x).relu()"""


@pytest.fixture
def hacked(tmp_path):
    return written(tmp_path / "hacked.py", more=MINE)
