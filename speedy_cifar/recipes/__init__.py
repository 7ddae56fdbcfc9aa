"""The recipes beyond `speedy`. Each trick is a mixin over the script's `Run`."""
