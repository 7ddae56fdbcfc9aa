"""A run on a CPU reuses its memory. The settings are global, so each test has its own process."""

import os
import platform

import pytest

from tests.helpers import python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="these are glibc's settings"),
]
UNTUNED = {k: v for k, v in os.environ.items() if not k.startswith(("THP_", "GLIBC_"))}

IS_MEMORY_KEPT = """
import torch
import speedy_cifar as sc

def resident_pages():
    return int(open("/proc/self/statm").read().split()[1])

def kept(size):
    block = torch.ones(size, dtype=torch.uint8)
    pages = resident_pages()
    del block
    return resident_pages() > pages - 1000

def loss(logits, targets):
    seen.append(kept(2**26))
    return logits.square().mean(1)

seen = []
sc.train(sc.load_data("demo"), loss=loss, width=8, epochs=0.2, device="cpu", verbose=False)
print(seen[0], seen[-1], kept(2**29))  # in the first step, in the last, and after the run
"""


def test_memory_is_kept_from_the_second_step_to_the_last():
    assert python("-c", IS_MEMORY_KEPT, env=UNTUNED).stdout.split() == ["False", "True", "False"]


def test_the_users_own_settings_stand():
    theirs = UNTUNED | {"GLIBC_TUNABLES": "glibc.malloc.top_pad=131072"}
    assert python("-c", IS_MEMORY_KEPT, env=theirs).stdout.split() == ["False"] * 3


def test_nothing_is_kept_on_a_machine_without_room():
    small = "from speedy_cifar.runs import allocator; allocator.ram = lambda: 2**28"
    assert python("-c", small + IS_MEMORY_KEPT, env=UNTUNED).stdout.split() == ["False"] * 3


def test_importing_the_package_is_early_enough_for_huge_pages():
    """With them, PyTorch starts every large tensor on a page."""
    code = "import main, speedy_cifar, torch; print(torch.empty(2**24).data_ptr() % 4096)"
    assert python("-c", code, env=UNTUNED).stdout.strip() == "0"
