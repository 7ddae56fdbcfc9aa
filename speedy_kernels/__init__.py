"""Fused kernels and CUDA graphs for any PyTorch net, as a backend of `torch.compile`.

forward = accelerate(net)
loss = F.cross_entropy(forward(images), labels)
"""

from speedy_kernels.frontend import Accelerated, accelerate

__all__ = ["Accelerated", "accelerate"]
