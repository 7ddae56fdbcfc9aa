import contextlib
import gc
import itertools
import os

import pytest
import torch

import main

with contextlib.suppress(ImportError):  # tests/test_cuda.py must run with pytest alone
    from hypothesis import settings

    seeded = {"derandomize": True, "database": None}
    settings.register_profile("seeded", deadline=None, max_examples=25, **seeded)
    settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or every collection walks through all of torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if item.get_closest_marker("cifar") and not os.environ.get("CIFAR10_DIR"):
        pytest.skip("CIFAR10_DIR is not set")


@pytest.fixture(autouse=True)
def seeded_and_offline(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("SPEEDY_CIFAR_MIRROR", "offline://")  # no test can reach the real server


@pytest.fixture(scope="session", autouse=True)
def start_up_once_for_each_net():
    """Half of a tiny run is the fp64 check and the count of FLOPs, which hang only on its shapes.

    The first run of a stock net makes them, and its equals reuse them. Other nets, and edited
    copies of main.py, make their own.
    """

    def once(method):
        answers = {}

        def remembered(run, *args):
            if run._needs_python():
                return method(run, *args)
            learning = [p.requires_grad for p in run.net.parameters()]
            switches = [run.h[key] for key in ("muon", "trim", "fold", "channels_last")]
            shapes = run.net, learning, switches, list(run.phases), getattr(run, "_tricks", args)
            key = repr([*shapes, run.device, run.dtype])
            if key not in answers:
                answers[key] = method(run, *args)
            return answers[key]

        return remembered

    with pytest.MonkeyPatch.context() as patch:
        for name in ("_try_swaps", "_count_flops"):
            patch.setattr(main.Run, name, once(getattr(main.Run, name)))
        yield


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


@pytest.fixture
def pool_launches(monkeypatch):
    """A CPU takes the mask pool's path in fp64, with plain PyTorch in place of the kernel.

    Without this it falls back to the stock pool. tests/test_pool.py proves the kernel itself.
    """

    def launch(big, small, mask, backward):
        launches.append(backward)
        even = big[:, : 2 * small.shape[1], : 2 * small.shape[2]]
        corners = [even[:, row::2, column::2] for row, column in main.CORNERS]
        if backward:
            for k, corner in enumerate(corners):
                corner.copy_(small * (mask == k))
        else:
            small[:], mask[:] = torch.stack(corners).max(0)

    launches = []
    monkeypatch.setattr(main, "launch_pool", launch)
    monkeypatch.setattr(main, "KERNEL_PASSED", {(torch.device("cpu"), torch.float64)})
    return launches


@pytest.fixture
def pretend_card(monkeypatch):
    """A CPU tries the fused kernels, and finds them to take 1 s where the plain way takes 2."""
    seconds = itertools.cycle([1.0, 2.0])
    monkeypatch.setattr(main, "_KERNEL_DEVICES", ("cpu",))
    monkeypatch.setattr(main, "_TIMES", {})
    monkeypatch.setattr(main, "_seconds_in_a_graph", lambda *_: next(seconds))
