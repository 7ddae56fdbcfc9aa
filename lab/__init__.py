"""Tools that study, tune and plot runs. They call `main.py`, and never repeat its loop."""
