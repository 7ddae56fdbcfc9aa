# /// script
# requires-python = ">=3.11.4"
# dependencies = ["torch>=2.11", "torchvision>=0.26"]
# ///
"""Train a network from scratch to 94% on CIFAR-10, in one file.

    python main.py                   # the `speedy` recipe; finds or downloads CIFAR-10
    python main.py --recipe fast     # the same accuracy for under a third of the work
    python main.py --recipe 95       # 95%, for a little more work than `speedy`
    python main.py --data demo       # a generated set: seconds on a laptop, no download

Measured on a CPU, `speedy` scores about 94.2%, and `fast` about 94.0%, so it misses 94% about every
other run; add `--epochs 18` to pass. `95` averages 95.0%. The time on a GPU is not yet measured.

Part 1 is the recipe, in plain PyTorch: read it to learn, and hack it. Part 2 makes the same step
faster. Part 3 gets data in and results out. Each part works with all below it cut off.
"""
