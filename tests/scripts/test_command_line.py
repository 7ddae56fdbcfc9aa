"""The two scripts themselves: alone, beside the package, and in a notebook."""

import ast
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from speedy_cifar.hyperparameters import flag
from speedy_cifar.runs.records import read_results
from speedy_cifar.runs.scaling import for_script
from speedy_cifar.scripts import script_of
from tests.helpers import (
    FLAGS,
    ROOT,
    SCRIPT,
    module_of,
    one_line,
    python,
    source_of,
    written,
)

SMALL_FLAGS = "--width 8 --batch-size 30 --epochs 2".split()


@pytest.fixture
def command(like_cifar, monkeypatch, recipe):
    """`python main.py` or `python fast.py`, in this process. It returns the exit status."""

    def command(*words, alone=False, file=None):
        file = file or module_of(recipe).__file__
        with monkeypatch.context() as patch:
            argv = file, "--data", like_cifar, *SMALL_FLAGS, *words
            patch.setattr(sys, "argv", [*map(str, argv)])
            patch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
            for package in ("speedy_cifar", "speedy_kernels") if alone else ():
                patch.setitem(sys.modules, package, None)
            try:
                runpy.run_path(str(file), run_name="__main__")
            except SystemExit as done:
                if isinstance(done.code, str):  # as Python does
                    print(done.code, file=sys.stderr)
                return 1 if isinstance(done.code, str) else done.code
            return 0

    return command


@pytest.mark.stock
def test_each_key_has_a_reason_and_a_use(recipe):
    source, keys = source_of(recipe), module_of(recipe).hyp.keys()
    assert re.findall(r'(?m)^    "(\w+)": .*,  # \S', source) == list(keys)
    assert set(re.findall(r'\bh\["(\w+)"\]', source)) == keys and "fmt:" not in source


@pytest.mark.stock
def test_the_scripts_repeat_their_shared_parts_exactly():
    def definitions(recipe):
        nodes = ast.parse(source := source_of(recipe)).body
        return {n.name: ast.get_source_segment(source, n) for n in nodes if hasattr(n, "name")}

    ours, theirs = definitions("speedy"), definitions("fast")
    shared = """Data whitening crop cutmix jitter shrink schedule precision accelerated logits_of
        make_criterion lookahead mean_over_views predict"""
    for name in shared.split():
        assert ours[name] == theirs[name], name
    tails = set()
    for recipe in ("speedy", "fast"):
        tail = source_of(recipe).partition("\ndef accuracy(")[2]
        tails.add(tail.replace(definitions(recipe)["check_settings"], ""))
    assert len(tails) == 1 and "def main(" in tails.pop()


def test_every_key_is_a_flag(command, recipe, capsys):
    assert command("--help", alone=True) == 0
    text = capsys.readouterr().out
    assert all(flag(key) in text for key in module_of(recipe).hyp) and "--no-mirror" in text


BAD_VALUES = [
    ("--epochs 0", "epochs must be"),
    ("--epochs nan", "epochs"),
    ("--epochs two", "--epochs"),
    ("--width 1.5", "--width"),
    ("--momentum 2", "momentum"),
    ("--translate 1000", "translate"),
    ("--activation step", "gelu"),
    ("--precision fp8", "fp16"),
    ("--tta 3", "tta"),
    ("--runs 0", "--runs"),
]


@pytest.mark.parametrize("words, cause", BAD_VALUES)
def test_a_bad_value_is_one_line_and_is_never_handed_over(
    command, capsys, monkeypatch, words, cause
):
    monkeypatch.setattr("speedy_cifar.command.parse", lambda *_: pytest.fail("it was handed over"))
    assert command(*words.split()) == 2
    assert one_line(capsys, cause).count("\n") == 1


@pytest.mark.parametrize("words", ["--widht 8", "--recipe fast", "--data demo"])
def test_alone_what_needs_the_package_says_so(command, capsys, words):
    assert command(*words.split(), alone=True) == 2
    assert one_line(capsys, words.split()[0], "pip install").count("\n") == 1


@pytest.mark.parametrize(
    "words, cause",
    [
        ("--lr 1e9 --weight-decay 1e9", "blew up"),
        ("--lr 1e9 --weight-decay 1e9 --eval-every 0", "--bias-lr"),
    ],
)
def test_alone_a_failed_run_is_one_line(command, capsys, words, cause):
    assert command(*words.split(), alone=True) == 1
    assert one_line(capsys, cause).count("\n") == 1


@pytest.mark.parametrize("more", [[], ["--device", "cpu"]])
@pytest.mark.parametrize("recipe", ["fast"])
def test_the_advice_after_a_blow_up_names_muons_rate(command, capsys, more):
    assert command("--muon-lr", "1e9", "--no-muon-rescale", *more) == 1
    one_line(capsys, "--muon-lr")


def test_logits_that_are_not_finite_fail_the_run(command, recipe, tmp_path, capsys):
    more = "plain = predict\npredict = lambda *given: plain(*given) / 0"
    assert command(file=written(tmp_path / "mine.py", more=more, recipe=recipe)) == 1
    one_line(capsys, "blew up")


@pytest.mark.parametrize("more", [[], ["--device", "cpu"]])
@pytest.mark.parametrize("recipe", ["fast"])
def test_two_shortcuts_are_refused(command, capsys, more):
    assert command("--third-conv", "--residual", *more) == 2
    one_line(capsys, "residual must be off with third_conv")


@pytest.mark.parametrize("more", [[], ["--device", "cpu"]])
@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 5000)])
def test_a_missing_or_cut_file_is_named(command, like_cifar, capsys, more, damage):
    damage(like_cifar / "data_batch_3.bin")
    assert command(*more) == 2
    assert one_line(capsys, "data_batch_3.bin").count("\n") == 1


def test_speedrun_raises_for_a_mistyped_key(tiny):
    with pytest.raises(ValueError, match="no key 'epoch'"):
        SCRIPT.speedrun(for_script(SCRIPT, tiny, "cpu")[0], epoch=1)


OWN_KEYS = [
    ("betas", (0.9, 0.99), "0.8,0.9", (0.8, 0.9)),
    ("widths", [1, 2], "[3,4,5]", [3, 4, 5]),
    ("kinds", ("a",), "b,cd", ("b", "cd")),
    ("shift", 0.0, "-2e-3", -0.002),
    ("net", "small", "12", "12"),
    ("loss", "plain", "focal", "focal"),
    ("subset", "all", "animals", "animals"),
    ("save", 1, "3", 3),
    ("compile", False, None, True),
]


@pytest.mark.parametrize("more", [[], ["--device", "cpu"]])
def test_a_key_of_any_kind_and_name_reaches_the_run(command, recipe, tmp_path, capsys, more):
    code = f"""hyp |= { ({key: default for key, default, *_ in OWN_KEYS}) }
plain = make_criterion
make_criterion = lambda h: print([h[key] for key in {[key for key, *_ in OWN_KEYS]}]) or plain(h)"""
    words = [f"{flag(key)}={text}" if text else flag(key) for key, _, text, _ in OWN_KEYS]
    file = written(tmp_path / "mine.py", more=code, recipe=recipe)
    assert command(*words, "--epochs", 0.2, *more, file=file) == 0
    assert str([value for *_, value in OWN_KEYS]) in capsys.readouterr().out


@pytest.mark.parametrize("cut", [None, 3073 * 9999])
@pytest.mark.cifar
def test_it_reads_the_real_set_and_sees_a_cut_between_two_images(cifar, tmp_path, cut):
    for file in Path(os.environ["CIFAR10_DIR"]).glob("*.bin"):
        (tmp_path / file.name).write_bytes(file.read_bytes()[: cut if "_4" in file.name else None])
    if cut:
        with pytest.raises(ValueError, match="data_batch_4.bin is cut short"):
            SCRIPT.load_cifar10(tmp_path)
    else:  # the package has taken it to bytes, and back
        again = for_script(SCRIPT, cifar, SCRIPT.DEVICE)[0]
        assert all(map(torch.equal, SCRIPT.load_cifar10(tmp_path)[:4], again))


def test_out_changes_no_weight_and_a_lone_copy_differs_only_by_winograd(command, recipe, tmp_path):
    def net(*words, **how):
        assert command(*run.split(), *words, file=file, **how) == 0
        return torch.load(tmp_path / "weights.pt")

    more = f"""plain = predict
def predict(net, *rest):
    torch.save(net.state_dict(), {str(tmp_path / "weights.pt")!r})
    return plain(net, *rest)"""
    file = written(tmp_path / "mine.py", more=more, recipe=recipe)
    run = "--width 16 --batch-size 64 --epochs 1 --start-scale 1 --precision fp32 --tta 1 --mirror"
    package = "--out", tmp_path, "--device", "cpu"
    typed, alone, other_seed = net(), net(alone=True), net("--seed", 4, alone=True)
    torch.testing.assert_close(net(*package), typed, atol=0, rtol=0)
    torch.testing.assert_close(net(*package, "--no-winograd"), alone, atol=0, rtol=0)
    gaps = [(each["head.weight"] - alone["head.weight"]).norm() for each in (typed, other_seed)]
    assert 0 < gaps[0] < gaps[1] / 10


def test_a_seed_also_seeds_numpy_and_random(like_cifar, tmp_path, recipe):
    more = "plain = crop\ncrop = lambda *a: plain(*a) + np.random.rand() + random.random()"
    script = script_of(written(tmp_path / "mine.py", more=more, recipe=recipe))
    data = script.load_cifar10(like_cifar)
    first, second = (script.speedrun(data, width=4, epochs=2, tta=1) for _ in range(2))
    assert first.logits.equal(second.logits)


@pytest.mark.slow
def test_copied_alone_it_learns_and_gives_the_mean(like_cifar, recipe, tmp_path):
    (tmp_path / "mine.py").write_text(source_of(recipe))
    (tmp_path / "speedy_cifar.py").write_text("raise SystemExit('it imported the package')")
    (tmp_path / "speedy_kernels.py").write_text("raise ModuleNotFoundError")
    rates = "--lr", 0.3, "--bias-lr", 10
    words = "--data", like_cifar, *SMALL_FLAGS, "--epochs", 9, *rates, "--runs", 2
    done = python("mine.py", *words, cwd=tmp_path)
    assert done.returncode == 0 and not done.stderr, done.stderr
    assert float(re.search(r"Mean (\S+)% \(std \S+\), \S+ s \(std \S+\)\n$", done.stdout)[1]) > 50


@pytest.mark.slow
def test_main_hands_fast_to_the_other_script_unless_it_is_an_edited_copy(like_cifar, tmp_path):
    words = "--data", like_cifar, *FLAGS, "--recipe", "fast", "--out", tmp_path
    assert "fast (fast.py)" in python(written(tmp_path / "same.py"), *words).stdout
    done = python(written(tmp_path / "mine.py", more="EDITED = True"), *words)
    assert done.returncode == 2 and "mine.py would be ignored" in done.stderr
    assert len(read_results(tmp_path / "results.jsonl")) == 1


NOTEBOOK = """import sys, torch
from IPython.core.interactiveshell import InteractiveShell
sys.argv, sys.modules["triton"] = ["ipykernel_launcher.py", "-f", "kernel.json"], None
for cell in {cells!r}:
    InteractiveShell.instance().run_cell(cell).raise_error()"""


@pytest.mark.slow
def test_in_a_notebook_a_paste_starts_nothing_and_later_cells_take_effect(
    like_cifar, recipe, tmp_path
):
    go = "run = speedrun(data, width=8, batch_size=30, epochs=1)\n"
    again = f"%run -i {ROOT / 'main.py'} --data {like_cifar} {' '.join(FLAGS)} --out . --resume"
    more = "make_criterion = lambda h: lambda logits, targets: 0 * logits.sum(1) + knob"
    uses_a_cell = written(tmp_path / "mine.py", more=more, recipe=recipe)
    cells = [
        "import torch; state = torch.get_rng_state()",
        source_of(recipe),
        "assert state.equal(torch.get_rng_state()) and not torch.cuda.is_initialized()",
        f"print('pasted'); data = load_cifar10({str(like_cifar)!r})",
        go + "first = run.net",
        """class Group(nn.Sequential):
    def __init__(self, inputs, outputs, h):
        super().__init__(nn.Conv2d(inputs, outputs, 3, 2), nn.ReLU())""",
        go + "assert type(run.net.groups[0]) is Group is not type(first.groups[0])",
        "make_criterion = lambda h: lambda logits, targets: 0 * logits.sum(1) + 7",
        go,
        "from speedy_cifar import train",
        "net, record = train(data, script=globals(), epochs=1, width=8)",
        "assert type(net.groups[0]) is Group and record['history'][0]['train_loss'] == 7",
        f"{again} --recipe fast",
        "print('SEEN', type(net).__name__, record['recipe'], len(data.train_labels))",
        again,
        again,
        "knob = 7",
        f"%run -i {uses_a_cell} --data {like_cifar} {' '.join(FLAGS)} --no-graphs",
        "assert record['history'][0]['train_loss'] == 7",
    ]
    done = python("-c", NOTEBOOK.format(cells=cells), cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.startswith("pasted\n"), done.stdout + done.stderr
    assert done.stdout.count(" 7.0000 ") == 4 and "SEEN SpeedyResNet fast 300" in done.stdout
    assert len(read_results(tmp_path / "results.jsonl")) == 3  # a notebook's run is never reused
