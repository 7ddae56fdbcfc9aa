"""The tuned path: the same passes of the net in less time. See docs/gpu.md."""
