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
    in_a_step.add(kept(2**26))
    return logits.square().mean(1)

before, in_a_step = kept(2**26), set()
sc.train(sc.load_data("demo"), loss=loss, width=8, epochs=0.1, device="cpu", verbose=False)
print(before, *in_a_step, kept(2**29))
"""


def test_only_a_steps_memory_is_kept():
    assert python("-c", IS_MEMORY_KEPT, env=UNTUNED).stdout.split() == ["False", "True", "False"]


def test_the_users_own_settings_stand():
    theirs = UNTUNED | {"GLIBC_TUNABLES": "glibc.malloc.top_pad=131072"}
    assert python("-c", IS_MEMORY_KEPT, env=theirs).stdout.split() == ["False"] * 3


def test_importing_the_package_is_early_enough_for_huge_pages():
    """With them, PyTorch starts every large tensor on a page."""
    code = "import main, torch; print(torch.empty(2**24).data_ptr() % 4096)"
    assert python("-c", code, env=UNTUNED).stdout.strip() == "0"
