"""The mask pool. Triton's interpreter must be chosen before its import, so those run in a child."""

import os
import re

import pytest
import torch

import main
from tests.helpers import python

SHAPES = [(2, 8, 6, 6), (3, 5, 7, 9), (1, 1, 2, 3), (2, 64, 15, 14)]


def check_against_pytorch(pool, device="cpu", shapes=SHAPES, dtypes=(torch.float16, torch.float32)):
    for shape in shapes:
        for dtype in dtypes:
            noise, ties = torch.randn(shape), torch.randint(2, shape)
            for x in (noise, ties, -1 - noise.abs(), ties.log(), noise.where(noise < 1, torch.nan)):
                x = x.to(device, dtype, memory_format=torch.channels_last).requires_grad_()
                ours, theirs = pool(x), torch.nn.functional.max_pool2d(x, 2)
                pull = torch.randn_like(theirs)
                grads = [torch.autograd.grad(y, x, pull)[0] for y in (ours, theirs)]
                torch.testing.assert_close(ours, theirs, atol=0, rtol=0, equal_nan=True)
                torch.testing.assert_close(*grads, atol=0, rtol=0)


@pytest.mark.slow
def test_the_kernel_in_tritons_interpreter():
    pytest.importorskip("triton")
    code = """import main, torch, tests.test_pool as t
torch.use_deterministic_algorithms(True)  # fills new memory with NaN, so a gap in a gradient shows
t.check_against_pytorch(main.mask_pool)
print(main.check_pool_kernel(torch.device("cpu"), torch.float16, 1))"""
    done = python("-c", code, env=os.environ | {"TRITON_INTERPRET": "1"})
    assert done.returncode == 0, done.stderr
    assert "it is slower here" in done.stdout  # the start-up check got past the values


@pytest.mark.slow
def test_the_form_that_inductor_gets():
    pool = torch.compile(main.best_pool, fullgraph=True, dynamic=False, backend="aot_eager")
    check_against_pytorch(pool, dtypes=[torch.float32])


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.slow
def test_it_builds_for_a100_and_h100_with_wide_loads(architecture, backward):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    constants = {"C": 64, "BACKWARD": backward, "BLOCK": 1024}
    types = {
        "big": "*fp16",
        "small": "*fp16",
        "mask": "*u8",
        "count": "i32",
        "H": "i32",
        "W": "i32",
    }
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(4)}
    signature = types | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(main.jitted_pool_kernel(), signature, constants, aligned)
    built = triton.compile(source, target=GPUTarget("cuda", architecture, 32)).asm
    assert built["cubin"]
    moves = re.findall(r"(?:ld|st)\.global(\S*)", built["ptx"])
    assert sorted(moves) == [".v2.b32"] + [".v4.b32"] * 5  # 8 masks; 5 times 8 values


def test_only_one_byte_a_window_is_saved(monkeypatch):
    monkeypatch.setattr(main, "launch_pool", lambda *_, **__: None)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda t: t):
        y = main.mask_pool(torch.randn(2, 8, 6, 6, requires_grad=True))
    assert saved == [y.numel()]


def wrong(big, small, mask, backward):
    (big if backward else small).fill_(1)


def broken(*_, **__):
    raise RuntimeError("no C compiler\nand a long story")


@pytest.mark.parametrize("launch, reason", [(wrong, "values are wrong"), (broken, "no C compiler")])
def test_it_steps_aside_with_one_line(monkeypatch, capsys, launch, reason):
    monkeypatch.setattr(main, "launch_pool", launch)
    note = main.check_pool_kernel.__wrapped__(torch.device("cpu"), torch.float32, 2)
    assert reason in note and capsys.readouterr().err.splitlines() == [note]
    check_against_pytorch(main.best_pool, shapes=SHAPES[:1])
