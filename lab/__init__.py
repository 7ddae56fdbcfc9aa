"""Commands that study, tune and time runs. What they share is in `speedy_cifar.lab`."""
