"""Run a recipe or an edited copy on the simulated A100: its seconds, memory and dearest work."""

from collections.abc import Sequence
from typing import Any

from speedy_cifar.command import Parser
from speedy_cifar.hyperparameters import full_settings, package_settings
from speedy_cifar.lab import common, simulated
from speedy_cifar.messages import show
from speedy_cifar.presets import Hyp


def sizes_for(switches: Hyp) -> simulated.Sizes:
    """Of CIFAR-10, after any split."""
    whole = simulated.CIFAR10
    held_out = round(whole.train_examples * switches["validation"])
    trained = round((whole.train_examples - held_out) * switches["subset"])
    return whole._replace(
        train_examples=max(2, trained), test_examples=held_out or whole.test_examples
    )


def print_estimate(name: str, found: dict[str, Any], top: int) -> None:
    seconds = f"{found['seconds']:.2f} s with TTA and {found['train_seconds']:.2f} s without"
    work = f"{found['flops'] / 1e15:.3g} PFLOP, " if found["flops"] else ""
    memory = f"{found['peak_memory_bytes'] / 2**30:.2f} GiB"
    steps = f"{found['steps']} steps of {found['launches'] / found['steps']:.0f} launches"
    show("", f"{name}: {seconds} | {work}{memory}, {steps}", *found["notes"])
    rows = [[what, f"{spent:.3f}", str(count)] for what, spent, count in found["dearest"][:top]]
    if rows:
        print(common.as_text([["operation", "seconds", "kernels"], *rows]))


def estimate(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("--set", **common.ADDS_UP, metavar="KEY=VALUE", help=common.SET_HELP)
    add("--alone", action="store_true", help="without speedy_kernels, as a lone copy runs")
    add("--top", type=common.at_least(0), default=12, metavar="N", help="operations to list")
    args = parser.parse_args(argv)
    scripts, changes = common.scripts_and_changes(args.set)
    print("Estimates, not measurements: CIFAR-10 on a simulated A100, in fp16")
    for recipe, script in scripts.items():
        h = full_settings(recipe, script, changes)
        found = simulated.estimate(script, h, sizes_for(package_settings(h, script)), args.alone)
        print_estimate(f"{recipe} ({script.file})", found, args.top)


if __name__ == "__main__":
    common.run_command(estimate)
