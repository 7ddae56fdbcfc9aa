"""Building the library that answers for CUDA, and the environment that preloads it."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

_HERE = Path(__file__).resolve().parent
_SITE = Path(str(importlib.util.find_spec("torch").origin)).parents[1]  # type: ignore[union-attr]
_HEADERS = _SITE / "nvidia/cu13/include", _SITE / "triton/backends/nvidia/include"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "speedy-cifar").expanduser()

_OF_CUDA = re.compile("(__)?cuda[A-Z]|cu[A-Z]|cublas|cudnn|cusolver")
# These need no GPU, and PyTorch reads what they answer.
_LEFT_REAL = re.compile(
    "cudaGetError|cudnnGet(Version|Cudart|Property|Error|LastError)"
    "|cudnn(Create|Destroy|Set|Get)Tensor"
)


def obstacle() -> str | None:
    """Why the simulator cannot run here, if it cannot."""
    if sys.platform != "linux":
        return "the simulated GPU needs Linux"
    if not shutil.which("g++"):
        return "the simulated GPU needs g++"
    if not all(folder.is_dir() for folder in _HEADERS):
        return "the simulated GPU needs a build of torch for CUDA 13, such as PyPI's"
    return None


def _wanted_functions() -> list[str]:
    """Those of CUDA's libraries that PyTorch or Triton may call."""
    libraries = (_SITE / "torch/lib").glob("lib*.so")
    listing = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    names = set(re.findall(r" [Uw] (\w+)", listing))
    tritons = (_SITE / "triton/backends/nvidia/driver.c").read_text(encoding="utf-8")
    names |= set(re.findall(r"\b(cu[A-Z]\w+)\(", tritons))
    return sorted(name for name in names if _OF_CUDA.match(name) and not _LEFT_REAL.match(name))


def _compile(library: Path) -> None:
    # A function that our sources do not define succeeds, and does nothing.
    defaults = [f"__attribute__((weak)) int {f}() {{ return 0; }}\n" for f in _wanted_functions()]
    rest = library.with_name("rest.c")
    rest.write_text("".join(defaults), encoding="utf-8")
    unfinished = library.with_suffix(".part")
    command = ["g++", "-std=c++20", "-O1", "-w", *(f"-I{folder}" for folder in _HEADERS)]
    command += [*map(str, _HERE.glob("cuda/*.cpp")), "-x", "c", str(rest)]
    command += ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-ldl", "-o", str(unfinished)]
    subprocess.run(command, check=True)
    unfinished.replace(library)


def _library() -> Path:
    """It is built once for each version of these files and each installation of torch."""
    sources = [*sorted(_HERE.glob("cuda/*")), Path(__file__), _SITE / "torch/version.py"]
    key = hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()[:12]
    library = _CACHE / f"simulator-{key}" / "libcuda.so.1"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_name("lock")):
        if not library.exists():
            _compile(library)
    return library


def environment(mode: str) -> dict[str, str]:
    """For a Python process that is to have the simulated GPU. `mode` is "clock" or "values"."""
    library = _library()
    paths = [str(_HERE / "startup"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "SIM": mode,
        "PYTHONPATH": os.pathsep.join(paths),
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        # What is built against the simulator must stay out of a real GPU's caches.
        "TRITON_CACHE_DIR": str(library.with_name("triton")),
        "TORCHINDUCTOR_CACHE_DIR": str(library.with_name(f"inductor-{mode}")),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
