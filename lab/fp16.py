"""`main.py --precision fp16` at a bearable speed on a CPU. It takes main.py's flags.

Every tensor is really fp16. Only convolutions and matrix products, which crawl in fp16 on a CPU,
are computed in fp32 from their fp16 inputs and rounded back, as tensor cores do.
"""

import sys
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from speedy_cifar.command import main

PRODUCTS = {"convolution", "convolution_backward", "bmm", "baddbmm"}


class TensorCores(TorchDispatchMode):
    """Also keeps, for each operation, the largest result and the largest share that underflowed."""

    def __init__(self) -> None:
        super().__init__()
        self.largest: dict[str, float] = {}
        self.lost: dict[str, float] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name not in PRODUCTS or args[0].dtype != torch.float16:
            return func(*args, **(kwargs or {}))

        def rounded(exact: torch.Tensor) -> torch.Tensor:
            low, high = exact.permute(*exact.dim_order()).aminmax()
            self.largest[name] = max(self.largest.get(name, 0), -float(low), float(high))
            sample = exact[:8]
            lost = ((sample.half() == 0) & (sample != 0)).float().mean()
            self.lost[name] = max(self.lost.get(name, 0), float(lost))
            return exact.half()

        wide = tree_map_only(torch.Tensor, torch.Tensor.float, args)
        return tree_map_only(torch.Tensor, rounded, func(*wide, **(kwargs or {})))


if __name__ == "__main__":
    with TensorCores() as cores:
        status = main([*sys.argv[1:], "--device", "cpu", "--precision", "fp16"])
    for name, largest in cores.largest.items():
        print(f"{name}: largest {largest:.4g} of 65504; at most {cores.lost[name]:.3%} underflowed")
    sys.exit(status)
