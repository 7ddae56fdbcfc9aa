"""Write the short file: Part 1 of main.py and an ending. `python lab/core.py > speedrun.py`"""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

_SCRIPT = Path(__file__).resolve().parents[1] / "main.py"

_OPENING = '''\
"""Train a network from scratch to 94% on CIFAR-10: the short form of speedy-cifar's main.py.

Run it or paste it into a notebook. The last line chooses the recipe.
"""

'''

_ENDING = '''\
# THE ENDING =======================================================================================

{imports}from torchvision.datasets import CIFAR10

{splitting}

def cifar10(folder: str = "data") -> Data:
    tensors = []
    for train in (True, False):
        part = CIFAR10(folder, train=train, download=True)
        images = torch.tensor(part.data).contiguous()  # (N, H, W, C)
        tensors += images.permute(0, 3, 1, 2), torch.tensor(part.targets)
    return Data(*tensors, part.classes, "CIFAR-10")


def speedrun(data: Data, h: Hyp, seed: int = 0) -> tuple[nn.Module, float]:
    """Train once with the settings `h`. Returns the net and its accuracy with TTA."""
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    torch.backends.cudnn.benchmark = True  # try each convolution algorithm, and keep the fastest
    keys = _keys(data.train_images, data.train_labels)
    data = _split(data, h, keys, _order(keys))[0].to(device)
    torch.manual_seed(seed)
    net = SpeedyResNet(h, data.train_images.shape[1], len(data.classes))
    {set_up}
    started = time.perf_counter()
    run.start(seed)
    for epoch in range(1, run.schedule.epochs + 1):
        for _ in run.epoch():
            pass  # a step has just been taken: look at `net` here
        loss, right = run.totals.tolist()  # this waits for the GPU
        seconds = time.perf_counter() - started
        print(f"epoch {{epoch:2}}  loss {{loss:.4f}}  training {{right:.2%}}  {{seconds:.2f}} s")
    logits, _ = run.test()
    accuracy = int((logits.argmax(1) == data.test_labels).sum()) / len(logits)
    print(f"Accuracy {{accuracy:.2%}}")
    return net, accuracy


if __name__ == "__main__":
    net, accuracy = speedrun(cifar10(), hyp | RECIPES["speedy"])  # or "fast", or "95"
'''
_PLAIN = {
    "imports": "import hashlib\nimport time\n\n",
    "set_up": "run = Loop(net, data, h, dtype)  # no warm-up: a first run pays for loading kernels",
}
_TUNED = {
    "imports": "",
    "set_up": "run = Run(net, data, h, dtype)\n    run.warm_up(compile=False)",
}


def short_file(speed: bool = False) -> str:
    head, *parts = re.split(r"(?m)^(?=# PART [123]\.)", _SCRIPT.read_text(encoding="utf-8-sig"))
    if len(parts) != 3:
        raise ValueError("main.py needs its lines that begin '# PART 1.', 2 and 3; put them back")
    splitting = re.search(r"(?ms)^# ---- Ordering and splitting.*?\n(.*?)\n^# ---- ", parts[2])
    if not splitting:
        raise ValueError("main.py needs its line '# ---- Ordering and splitting'; put it back")
    ending = _ENDING.format(
        splitting=splitting[1].removeprefix("\n"), **_TUNED if speed else _PLAIN
    )
    requirements = head.partition('"""')[0]
    body = "".join(parts[: 2 if speed else 1])
    return requirements + _OPENING + body + ending


def core(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speed", action="store_true", help="take Part 2, the speed, along")
    try:
        sys.stdout.buffer.write(short_file(parser.parse_args(argv).speed).encode())
    except ValueError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    core()
