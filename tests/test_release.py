"""The two promises: what a release offered still works, and what it stored still opens."""

import contextlib
import functools
import importlib
import json
import re
import shutil
import sqlite3
import subprocess

import numpy as np
import pytest
import torch

import main
from lab import bench, collect, gpu, prune, report, sweep
from tests.helpers import ROOT, imported, python, started
from tests.release import pin

FIRST, SECOND = RELEASES = "1e4843c", "bdd57f2"


def folder_of(release):
    return ROOT / "tests/release" / release


def pinned(name):
    """A case for each entry of that file, in each release."""
    return [
        pytest.param(key, value, id=f"{release}-{key}")
        for release in RELEASES
        for key, value in json.loads((folder_of(release) / name).read_text()).items()
    ]


RECORDS = {
    (release, record["recipe"]): record
    for release in RELEASES
    for record in main.read_results(folder_of(release) / "results.jsonl")
}
QUESTIONS = [(FIRST, question) for question in pin.QUESTIONS]
QUESTIONS += [(SECOND, question) for question in pin.QUESTIONS + pin.MORE_QUESTIONS]
every_stored_run = pytest.mark.parametrize("release, recipe", RECORDS)


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """Work in a folder as the release left it."""
    shutil.copytree(folder_of(release), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    pin.write_set("set.npz")
    with contextlib.closing(sqlite3.connect("study.db")) as study:
        study.executescript((tmp_path / "study.sql").read_text())
    return tmp_path


def out_of_history(release, file, folder):
    command = ["git", "show", f"{release}:{file}"]
    shown = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    if shown.returncode:
        pytest.skip(f"this checkout's history lacks {release}")
    return imported(folder / "released.py", shown.stdout)


@pytest.fixture
def released_script(release, stored):
    return out_of_history(release, "main.py", stored)


@pytest.fixture
def no_training(release, monkeypatch):
    if release != FIRST:  # it stored which code diverged, so other code would try those runs again
        monkeypatch.setattr(main, "source_hash", lambda: RECORDS[release, "fast"]["source_hash"])

    def refuse(*_, **__):
        pytest.fail("a stored run was made again")

    monkeypatch.setattr(main, "train", functools.wraps(main.train)(refuse))
    main.train.__kwdefaults__ = main.train.__wrapped__.__kwdefaults__


@pytest.mark.parametrize("module, interface", pinned("interface.json"))
def test_every_public_name_takes_its_arguments(module, interface):
    for name, then in interface.items():
        value = functools.reduce(getattr, name.split("."), importlib.import_module(module))
        if then is not None:
            now = pin.parameters(value)
            if then and then[-1].startswith("VAR_KEYWORD"):  # it stays last, after new keywords
                assert now.pop() == then[-1], name
                then = then[:-1]
            assert now[: len(then)] == then, name
            assert all("=" in added for added in now[len(then) :]), name


@pytest.mark.parametrize("command, flags", pinned("flags.json"))
def test_every_flag_is_there(command, flags):
    function, *words = command.split()
    assert flags and set(flags) <= set(pin.flags(function, words))


def test_a_run_has_the_attributes_that_callbacks_read(tiny):
    run = started(tiny, "fast")
    next(run.epoch())
    names = """data dtype device net schedule h make_optimizer ema step phases notes compiled
        loss_of graphs optimizers muons groups totals flops compile_seconds scale loader""".split()
    assert set(names) <= set(vars(run))
    assert [group.get("name") for group in run.groups] == ["stem.bias", "biases", "weights", None]


@every_stored_run
def test_a_seed_trains_to_the_weights_that_it_did(released_script, recipe):
    # The release trains here too: CPUs round differently, and training amplifies it, so on another
    # CPU the release itself does not end at the weights that it stored.
    options = {"device": "cpu", "precision": "fp32", **pin.SMALL}
    net, _ = main.train("set.npz", recipe, **options)
    then, _ = released_script.train("set.npz", recipe, **options)
    torch.testing.assert_close(net.state_dict(), then.state_dict(), atol=2e-3, rtol=2e-3)


@every_stored_run
def test_a_record_holds_what_it_did(stored, recipe):
    _, record = main.train("set.npz", recipe, device="cpu", precision="fp32", **pin.SMALL)
    then = torch.load(f"{recipe}.pt", weights_only=True)
    assert set(then["record"]) <= set(record)
    assert then["record"]["hyp"].items() <= record["hyp"].items()
    assert then["record"]["data_hash"] == record["data_hash"]


@every_stored_run
def test_a_checkpoint_scores_as_it_did(stored, capsys, release, recipe):
    net, record = main.load_checkpoint(f"{recipe}.pt")
    data = main.load_data("set.npz")
    loss, _ = main.score(
        main._logits(net, record, data.test_images, "cpu", "auto"), data.test_labels
    )
    assert record == RECORDS[release, recipe] and loss == pytest.approx(
        record["test_loss"], rel=1e-4
    )
    assert main.main(["--load", f"{recipe}.pt", "--data", "set.npz"]) == 0
    assert f"Accuracy {record['accuracy']:.2%}" in capsys.readouterr().out


@every_stored_run
def test_stored_settings_still_build_a_run(tiny, release, recipe):
    h = RECORDS[release, recipe]["hyp"]
    run = main.Run(main.SpeedyResNet(h), tiny, h, torch.float32)
    run.warm_up()
    run.start(0)
    assert len(list(run.epoch())) == 8


@pytest.mark.parametrize("release, recipe", [(FIRST, "speedy"), (FIRST, "fast")])
def test_stored_settings_are_counted_as_todays_are(capsys, release, recipe):
    bench.print_counts({(recipe, "tuned"): RECORDS[release, recipe]["hyp"]}, detail=False)
    then = capsys.readouterr().out
    bench.print_counts({(recipe, "tuned"): main.settings(recipe, **pin.SMALL)}, detail=False)
    assert recipe in then and capsys.readouterr().out == then


@every_stored_run
def test_results_are_resumed(stored, no_training, capsys, recipe):
    assert main.main([*pin.WHERE, *pin.FLAGS, "--recipe", recipe, "--resume"]) == 0
    assert "1 of 1 runs" in capsys.readouterr().out


@pytest.mark.parametrize("release, question", QUESTIONS)
def test_a_study_gives_its_answer_again_with_no_training(stored, no_training, release, question):
    for answer in stored.glob("*-*.json"):
        answer.unlink()
    sweep.sweep([*question.split(), *pin.WHERE, *pin.SET])
    (path,) = stored.glob("*-*.json")
    then, now = (json.loads(p.read_text()) for p in (folder_of(release) / path.name, path))
    if release == FIRST:
        assert now.keys() - then.keys() == {"notes", "question", "size"}
        assert "edited" in now["notes"][0]
    if "exchange" in question:
        for key in ("curve", "low", "high"):  # CPUs round differently
            assert now[key] == pytest.approx(then[key], rel=1e-3)
        # These runs all tie, so rounding decides where the flat curve meets the target. Even the
        # release does not repeat that on another CPU, so it fits them again here.
        fit = out_of_history(release, "lab/stats.py", stored).exchange_rate
        runs = [(p["settings"]["epochs"], a) for p in then["points"] for a in p["accuracies"]]
        then |= fit(*zip(*runs, strict=True), then["target"], then["pass_rate"])
    assert then.items() <= now.items()


@pytest.mark.parametrize("release", [SECOND])
def test_a_collection_and_its_pruning_give_their_answers_again(stored, no_training):
    answers = [*stored.glob("collect-*.json"), *stored.glob("prune-*.json")]
    before = {path: json.loads(path.read_text()) for path in answers}
    (scores,) = stored.glob("collect-*/scores-0-1.npz")
    then = dict(np.load(scores))
    for path in (*before, scores):
        path.unlink()
    collect.collect(pin.COLLECTION)
    prune.prune(pin.PRUNING)
    assert len(before) == 2
    for path, answer in before.items():
        assert answer.items() <= json.loads(path.read_text()).items()
    for name, values in then.items():
        np.testing.assert_allclose(np.load(scores)[name], values, atol=1e-5)


def test_the_figures_of_a_card_are_read():
    lines = main.read_results(folder_of(SECOND) / "figures.jsonl")
    seconds = lines[0]["train_seconds"] + lines[0]["eval_seconds"]
    assert gpu._table(lines)[1][:3] == ["fast eager", "done", f"{seconds:.3f}"]


@pytest.mark.parametrize("release", [SECOND])
@pytest.mark.slow
def test_a_lone_copy_reads_data_and_saves_and_loads(stored):
    shutil.copy(ROOT / "main.py", stored)
    for package in ("speedy", "speedy_formats", "lab"):  # even if they are installed
        (stored / f"{package}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    code = f"""import main
assert not main.main({[*pin.WHERE, *pin.FLAGS, "--recipe", "fast", "--save", "new.pt"]})
for name in ("new.pt", "fast.pt"):
    assert not main.main(["--load", name, "--data", "set.npz"])"""
    done = python("-c", code, cwd=stored)
    assert done.returncode == 0, done.stderr
    trained, loaded, old = re.findall(r"Accuracy (\S+)", done.stdout)
    assert trained == loaded and old == f"{main.load_checkpoint('fast.pt')[1]['accuracy']:.2%}"


@pytest.mark.parametrize("release", [FIRST])
@pytest.mark.parametrize("question", pin.QUESTIONS)
def test_asking_again_replaces_an_old_answer_and_no_other(stored, no_training, question):
    kind = question.split()[0]
    sweep.sweep([*question.split(), *pin.WHERE, *pin.SET])
    (path,) = stored.glob(f"{kind}-*.json")
    other = json.dumps(
        json.loads((folder_of(FIRST) / path.name).read_text()) | {"setting": "4 seeds"}
    )
    path.write_text(other)
    sweep.sweep([*question.split(), *pin.WHERE, *pin.SET])
    assert path.read_text() == other and len(list(stored.glob(f"{kind}-*.json"))) == 2


def test_an_old_study_is_not_taken_for_one_of_the_same_bytes_in_another_shape(stored, no_training):
    with np.load("set.npz") as file:
        arrays = {k: a.reshape(-1, 10, 40, 3) if k[0] == "x" else a for k, a in file.items()}
    np.savez("set.npz", **arrays)
    with pytest.raises(pytest.fail.Exception, match="made again"):
        sweep.sweep([*pin.QUESTIONS[0].split(), *pin.WHERE, *pin.SET])


@pytest.mark.parametrize("release", [FIRST])
@pytest.mark.parametrize("validation", ["0", "0.3"])
def test_old_runs_on_a_set_with_copies_keep_their_split(
    stored, released_script, capsys, validation
):
    with np.load("set.npz") as file:
        np.savez("twice.npz", x=file["x_train"].repeat(2, 0), y=file["y_train"].repeat(2))
    usual = [*pin.WHERE, *pin.FLAGS, "--data", "twice.npz", "--validation", validation]
    assert released_script.main([*usual, "--save", "old.pt"]) == 0
    assert main.main([*usual, "--resume", "--runs", "2"]) == 0
    said = capsys.readouterr()
    assert "1 of 2 runs" in said.out and "keep that split" in said.err
    assert main.main([*usual, "--seed", "2"]) == 0
    old, continued, fresh = main.read_results(stored / "results.jsonl")[-3:]
    assert old["data_hash"] == continued["data_hash"] != fresh["data_hash"]
    capsys.readouterr()
    assert main.main(["--load", "old.pt", "--data", "twice.npz"]) == 0
    said = capsys.readouterr()
    assert f"{old['accuracy']:.2%} on {old['test_examples']} {old['split']} images" in said.out
    assert "not the run's own" not in said.err


def test_every_new_setting_says_which_value_gives_the_release():
    assert main.hyp.keys() == RECORDS[FIRST, "speedy"]["hyp"].keys() | main._ADDED.keys()


def test_every_setting_counts_in_a_runs_identity():
    h = main.settings()
    others = [h | {key: "other"} for key in [*h, "new"]]
    assert len({main.identity("data", each, "fp32", 0) for each in [h, *others]}) == len(h) + 2


def test_a_setting_of_ones_own_loses_no_stored_run(stored, no_training, monkeypatch, capsys):
    monkeypatch.setitem(main.hyp, "betas", (0.8, 0.9))
    resume = [*pin.WHERE, *pin.FLAGS, "--resume"]
    compare = [*pin.QUESTIONS[0].split(), *pin.WHERE, *pin.SET]
    assert main.main(resume) == 0 and "1 of 1 runs" in capsys.readouterr().out
    sweep.sweep(compare)
    with pytest.raises(pytest.fail.Exception, match="made again"):
        main.main([*resume, "--betas", "0.5,0.9"])
    for change in (["betas=0.5,0.9"], ["graphs=off"], ["--precision", "bf16"]):
        with pytest.raises(pytest.fail.Exception, match="made again"):
            sweep.sweep([*compare, *change])


def test_the_report_shows_all_of_it(stored, release):
    report.report(["."])
    page = (stored / "report.html").read_text()
    titles = ("Runs", "Inside one run", "Compare", "Search", "Checkpoint")
    titles += () if release == FIRST else ("Ablate", "Exchange", "Single images", "Prune")
    assert all(f"<h2>{title}</h2>" in page for title in titles) and "Left out" not in page


def test_the_net_takes_half_precision_on_meta_where_there_is_no_autocast(recipe):
    net = main.SpeedyResNet(main.settings(recipe)).to("meta")
    assert net(torch.empty(2, 3, 32, 32, dtype=torch.float16, device="meta")).shape == (2, 10)
