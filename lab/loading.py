"""Time and memory of `load_data` on generated 32x32 colour sets, each in a fresh process."""

import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import main
from lab import common


def write(folder: Path, count: int) -> dict[str, Path]:
    images = np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    np.savez(folder / "set.npz", x=images, y=np.arange(count) % 100)
    for label in range(100):
        (first := folder / "set" / str(label) / "first.png").parent.mkdir(parents=True)
        Image.fromarray(images[label]).save(first)
        for i in range(1, count // 100):  # links are quick to make, and decode like any file
            first.with_name(f"{i}.png").hardlink_to(first)
    return {".npz": folder / "set.npz", "folders of PNGs": folder / "set"}


def measure(path: Path) -> tuple[float, int]:
    cpu = torch.device("cpu")
    before, started = main.peak_memory(cpu) or 0, time.perf_counter()
    main.load_data(path)
    return time.perf_counter() - started, (main.peak_memory(cpu) or 0) - before


def loading() -> None:
    parser = main.Parser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=common.at_least(200), default=[50_000, 500_000])
    rows = [["form", "images", "seconds", "GiB added at the peak"]]
    # The writing too is done in a child, as children inherit their parent's peak.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        for count in parser.parse_args().counts:
            with tempfile.TemporaryDirectory() as folder:
                for form, path in fresh.submit(write, Path(folder), count).result().items():
                    seconds, peak = fresh.submit(measure, path).result()
                    rows.append([form, f"{count:,}", f"{seconds:.1f}", f"{peak / 2**30:.2f}"])
    print(common.as_text(rows))


if __name__ == "__main__":
    common.run_command(loading)
