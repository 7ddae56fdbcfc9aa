import contextlib
import os

import pytest
import torch

import main

with contextlib.suppress(ImportError):  # tests/test_cuda.py must run with pytest alone
    from hypothesis import settings

    seeded = {"derandomize": True, "database": None}
    settings.register_profile("seeded", deadline=None, max_examples=25, **seeded)
    settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if item.get_closest_marker("cifar") and not os.environ.get("CIFAR10_DIR"):
        pytest.skip("CIFAR10_DIR is not set")


@pytest.fixture(autouse=True)
def seeded_and_offline(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("SPEEDY_CIFAR_MIRROR", "offline://")  # no test can reach the real server


@pytest.fixture(scope="session")
def demo():
    return main.load_data("demo")


@pytest.fixture(scope="session")
def tiny(demo):
    return main.Data(
        *(t[:128] for t in demo[:2]), *(t[:40] for t in demo[2:4]), demo.classes, "tiny"
    )


@pytest.fixture(scope="session")
def tiny_file(tiny, tmp_path_factory):
    import numpy as np

    path = tmp_path_factory.mktemp("data") / "tiny.npz"
    names = ("x_train", "y_train", "x_test", "y_test")
    np.savez(path, **{name: t.numpy() for name, t in zip(names, tiny[:4], strict=True)})
    return str(path)


@pytest.fixture(scope="session")
def cifar():
    return main.load_data(os.environ["CIFAR10_DIR"])


@pytest.fixture(params=["speedy", "fast"])
def recipe(request):
    """Between them these use every piece. Tests of a recipe's own numbers take `every_recipe`."""
    return request.param


@pytest.fixture
def trained(monkeypatch):
    """The records of all that `main.train` makes."""
    records, real = [], main.train

    def train(*args, **options):
        records.append((result := real(*args, **options))[1])
        return result

    monkeypatch.setattr(main, "train", train)
    return records
