"""Time and memory of `load_data` on generated 32x32 colour sets, each in a fresh process."""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from speedy_cifar.command import Parser
from speedy_cifar.data.load import load_data
from speedy_cifar.lab import common
from speedy_cifar.runs.device import peak_memory

with common.lab_extra():
    import pyarrow as pa
    import pyarrow.parquet as pq


def _write_parquet(path: Path, pngs: list[bytes], count: int) -> None:
    cells = [{"bytes": pngs[i % len(pngs)], "path": None} for i in range(count)]
    table = pa.table({"img": cells, "label": np.arange(count) % len(pngs)})
    pq.write_table(table, path, use_dictionary=False, compression="none")  # as large as a real one


def write(folder: Path, count: int) -> dict[str, Path]:
    images = np.random.default_rng(0).integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    np.savez(folder / "set.npz", x=images, y=np.arange(count) % 100)
    pngs = [folder / f"{label}.png" for label in range(100)]
    for label, png in enumerate(pngs):
        Image.fromarray(images[label]).save(png)
        (folder / "set" / str(label)).mkdir(parents=True)
    (folder / "table/train").mkdir(parents=True)
    for i in range(count):  # links are quick to make, and decode like any file
        (folder / f"set/{i % 100}/{i}.png").hardlink_to(pngs[i % 100])
        (folder / f"table/train/{i}.png").hardlink_to(pngs[i % 100])
    lines = (f"{i},{i % 100}\n" for i in range(count))
    (folder / "table/labels.csv").write_text("id,label\n" + "".join(lines))
    _write_parquet(folder / "set.parquet", [png.read_bytes() for png in pngs], count)
    return {
        ".npz": folder / "set.npz",
        "folders of PNGs": folder / "set",
        "PNGs and a table": folder / "table",
        "Parquet": folder / "set.parquet",
    }


def measure(path: Path) -> tuple[float, int]:
    cpu = torch.device("cpu")
    before, started = peak_memory(cpu) or 0, time.perf_counter()
    load_data(path)
    return time.perf_counter() - started, (peak_memory(cpu) or 0) - before


def loading() -> None:
    parser = Parser(description=__doc__)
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
