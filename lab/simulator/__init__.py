"""A simulated A100, on which PyTorch's own CUDA code runs without a GPU. See docs/simulator.md."""
