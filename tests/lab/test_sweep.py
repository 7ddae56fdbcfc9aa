import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import uuid
from types import SimpleNamespace

import pytest
import sqlalchemy as sql

import speedy_cifar as sc
from lab import report, sweep
from speedy_cifar.command import exit_status
from speedy_cifar.lab import plots, seconds, simulated
from speedy_cifar.lab.store import RUNS, Store
from speedy_cifar.presets import RECIPES
from speedy_cifar.runs.records import read_results
from speedy_cifar.scripts import script_of
from tests.helpers import ROOT, one_line, source_of, written

SET = "--set width=4 batch_size=32 epochs=1 validation=0.4 mirror=on".split()


@pytest.fixture(autouse=True)
def no_simulator_unless_asked(request, monkeypatch):
    """Each estimate takes seconds."""
    if "simulator" not in request.fixturenames and "front" not in request.node.name:
        monkeypatch.setattr(seconds.build, "obstacle", lambda: "this test has no simulator")


@pytest.fixture
def words(tiny_file, tmp_path):
    usual = ["--data", tiny_file, "--out", str(tmp_path), "--device", "cpu", "--runs", "2", *SET]
    return lambda text: [text.split()[0], *usual, *text.split()[1:]]


@pytest.fixture
def ask(words, tmp_path):
    def ask(text):
        assert exit_status(lambda: sweep.sweep(words(text))) == 0
        return json.loads(max(tmp_path.glob("*.json"), key=os.path.getmtime).read_text())

    return ask


@pytest.fixture
def pretend(patch):
    """In place of training, a function of the seed and the settings gives a record's scores."""

    def pretend(scores):
        def train(data, recipe, seed, hyp, **_):
            usual = {"flops": 1, "tempered_loss": 1, "history": [], "train_seconds": seed + 1}
            return None, usual | {"seed": seed, "device": "cpu"} | scores(seed=seed, **hyp)

        patch("train", train)

    return pretend


def test_compare_runs_each_seed_once_and_on_validation(ask, trained):
    ask("compare --b epochs=2")
    answer = ask("compare --b epochs=2 --runs 3")
    assert [(r["hyp"]["epochs"], r["seed"]) for r in trained] == [
        (e, s) for s in range(3) for e in (1, 2)
    ]
    assert {record["split"] for record in trained} == {"validation"}
    gap = sum(
        b["accuracy"] - a["accuracy"] for a, b in zip(trained[::2], trained[1::2], strict=True)
    )
    assert answer["difference"] == pytest.approx(gap / 3)


def test_any_number_of_arms_each_paired_with_the_first(ask, pretend, capsys, tmp_path):
    @pretend
    def scores(seed, epochs, **_):
        return {"accuracy": 0.5 + seed / 10 + (epochs - 1) * (0.01 + seed % 2 / 10_000)}

    answer = ask("compare --b epochs=2 --arm epochs=0.5 --runs 3")
    better, worse = (pair["verdict"] for pair in answer["paired"])
    assert (better, worse) == ("better", "worse")
    assert answer["paired"][0].items() <= answer.items()
    said = capsys.readouterr().out
    assert "epochs=0.5 against defaults, seed for seed: -0.50" in said
    for side in answer["sides"]:
        assert "{mean:.2%} ({mean_low:.2%} to {mean_high:.2%})".format(**side) in said
    report.report([str(tmp_path)])
    assert "Left out" not in (tmp_path / "report.html").read_text()


def test_results_hold_each_run_of_each_arm_once_and_warnings_name_theirs(ask, tmp_path, capsys):
    wild = "lr=1e+09 loss_scale=1e+09 weight_decay=1e+09"
    for runs in (2, 3):
        ask(f"compare --b tta=1 --arm {wild} --runs {runs}")
    lines = read_results(tmp_path / "results.jsonl")
    expected = [(arm, seed) for arm in ("defaults", wild, "tta=1") for seed in range(3)]
    assert sorted((line["arm"], line["seed"]) for line in lines) == expected
    assert all(("diverged" in line) == (line["arm"] == wild) for line in lines)
    assert f"{wild}, seed 2: This run diverged" in capsys.readouterr().err
    report.report([str(tmp_path)])
    assert "not a whole result" not in capsys.readouterr().err


GAIN = """hyp["gain"] = 1.0
def logits_of(net, images, h, usual=logits_of):
    return h["gain"] * usual(net, images, h)"""


def test_an_edited_copy_is_searched_and_ablated_and_its_text_is_kept(ask, tmp_path):
    text = (script := written(tmp_path / "mine.py", more=GAIN)).read_text()
    shared = f"{' '.join(SET)} {script}"
    answer = ask(f"search --space gain=0.5:2 --trials 2 --finalists 1 {shared}")
    gains = {record["hyp"]["gain"] for record in Store(tmp_path).records()}
    ends = {0.5, 2}  # two short runs show that the key has an effect
    assert gains == ends | {trial["settings"]["gain"] for trial in answer["trials"]}
    script.write_text(text + "EDITED_AGAIN = True\n")
    later = ask(f"ablate --tricks tta {shared} gain=2")
    kept = [(tmp_path / each["scripts"][str(script)]).read_text() for each in (answer, later)]
    assert kept == [text, script.read_text()] and len(later["paired"]) == 1


def test_flags_that_are_given_twice_add_up(ask, trained):
    ask("compare --set tta=1 --a translate=0 --a cutmix=0 --b warmup=0 --b momentum=0.5")
    a, b = (record["hyp"] for record in trained[:2])
    assert (a["width"], a["tta"], a["translate"], a["cutmix"]) == (4, 1, 0, 0)
    assert (b["warmup"], b["momentum"]) == (0, 0.5)
    answer = ask("search --space tta=1,2 --space translate=0,1 --trials 1")
    assert answer["space"].keys() == {"tta", "translate"}


def test_a_shared_key_needs_an_effect_in_only_one_arm(ask, trained):
    ask("compare --set muon_lr=0.1 --b recipe=fast")
    assert [record["hyp"].get("muon_lr") for record in trained[:2]] == [None, 0.1]


def test_an_edit_counts_or_is_refused(ask, words, tmp_path, capsys, like_cifar, trained):
    def refused(question, cause):
        assert exit_status(lambda: sweep.sweep(words(question))) == 2
        one_line(capsys, cause)

    (script := tmp_path / "mine.py").write_text(source_of() + "# Only a comment differs.\n")
    refused(f"compare --b {script}", "the same code and settings")
    written(script, more='hyp["epochs"] = 3.0')
    refused(f"compare --b {script}", "changes epochs")
    written(script, more='hyp["widen_third"] = 1.0')
    stock, ours = ask(f"compare --b {script}")["sides"]
    assert ours["flops"] < stock["flops"]
    inverted = """def load_cifar10(path, load=load_cifar10):
    return (data := load(path))._replace(train_images=data.train_images.flip(2))"""
    written(script, more=inverted)
    refused(f"compare --b {script} --data {like_cifar}", "reads the set otherwise")


@pytest.mark.parametrize(
    "question", ["compare --b {script}", "compare --set {script} --b lr=0.5",
                 "search --set {script} --space momentum=0.5:0.9 lr=0.1:1"]
)  # fmt: skip
def test_a_change_without_effect_stops_the_sweep(words, tmp_path, capsys, trained, question):
    deaf = """def make_optimizers(net, h, usual=make_optimizers):
    return usual(net, h | {"lr": 0.25, "bias_lr": 1.0})"""
    script = written(tmp_path / "mine.py", more=deaf)
    question = f"{question.format(script=script)} --runs 5 --set lr=0.25 bias_lr=1 warmup=0"
    assert exit_status(lambda: sweep.sweep(words(question))) == 2
    one_line(capsys, "very same weights", "no effect")
    assert {record["seed"] for record in trained} == {0}


@pytest.mark.parametrize("score, best", [("accuracy", 0.9), ("loss", 0.5)])
def test_the_chosen_score_decides(ask, pretend, score, best):
    @pretend
    def scores(seed, momentum, **_):  # the two disagree
        noise = seed % 2 * momentum / 1e5
        return {"accuracy": momentum + noise, "tempered_loss": momentum + noise}

    answer = ask(f"search --space momentum=0.5,0.9 --trials 6 --score {score}")
    assert answer["winner"]["settings"] == {"momentum": best}
    answer = ask(f"compare --a momentum=0.5 --b momentum=0.9 --score {score}")
    assert answer["verdict"] == ("better" if best == 0.9 else "worse")


def test_a_winner_is_an_arm_on_fresh_seeds_and_keeps_its_name(ask, pretend, capsys, tmp_path):
    pretend(lambda seed, momentum=0.85, **_: {"accuracy": momentum - seed % 3 * momentum / 100})
    found = ask("search --space momentum=0.1:0.7 --trials 3 --set tta=2 --name slow")
    searched = {line["seed"] for line in read_results(tmp_path / "results.jsonl")}
    usual, winner = (answer := ask("compare --b winner=slow"))["sides"]
    assert winner["settings"].items() >= (found["winner"]["settings"] | {"tta": 2}).items()
    assert winner["name"] == "slow" and searched.isdisjoint(winner["seeds"])
    assert f"{sum(usual['train_seconds']) / 2:.2f}" in capsys.readouterr().out.replace(",", "")
    renamed = ask("compare --b winner=slow --names ours theirs")
    assert [side["name"] for side in renamed["sides"]] == ["ours", "theirs"]
    assert renamed["paired"] == answer["paired"]


def test_a_run_without_a_learning_curve_stands_in_for_none_with_one(ask):
    for flag, scored in (("", False), ("--eval-every 1", True)):
        (row,) = ask(f"compare --b tta=1 {flag}")["sides"][0]["histories"][0]
        assert ("accuracy_no_tta" in row) == scored


def test_a_recipe_named_by_a_number_stays_a_name(ask, trained):
    ask("compare --b recipe=95")
    assert {record["recipe"] for record in trained} == {"speedy", "95"}


def test_ablate_gives_accuracy_and_flops(ask, capsys):
    answer = ask(f"ablate --tricks resizing tta {' '.join(SET)} start_scale=0.5")
    resizing, tta = answer["tricks"]
    assert resizing["flops"] > answer["base"]["flops"] == tta["flops"]
    assert "FLOPs it adds" in capsys.readouterr().out


def test_every_trick_is_used_by_a_recipe_and_can_be_switched_off():
    for name, off in sweep.TRICKS.items():
        having = [r for r in RECIPES if off.keys() <= sc.settings(r).keys()]
        changed = [sc.settings(r, **off) != sc.settings(r) for r in having]
        assert any(changed) or (name == "p-norm" and having), name


def test_exchange_runs_fractional_epochs(ask, trained):
    answer = ask("exchange --epochs 0.5 1.5 4 --target 0.2")
    assert [record["steps"] for record in trained] == [1, 3, 8] * 2
    epochs = [record["hyp"]["epochs"] for record in trained]
    assert epochs == [0.5, 1.5, 4] * 2 and answer["grid"][::49] == pytest.approx([0.5, 4])


def test_exchange_fits_each_score_to_its_own_epochs(ask, pretend):
    @pretend
    def scores(seed, epochs, **_):
        return {"accuracy": 1 - (0.1 + 0.4 / epochs) * (1.001 if seed else 0.999)}

    answer = ask("exchange --epochs 8 1 2 4 --target 0.8")
    assert answer["needed"] == pytest.approx(4, rel=0.02)
    for epochs, low, high in zip(answer["grid"], answer["low"], answer["high"], strict=True):
        assert high - 0.005 < low < 0.9 - 0.4 / epochs < high


def wider_is_better(seed, epochs, width, **_):
    """Twice the width needs half the epochs, and each costs three times as much."""
    error = (0.1 + 1.6 / epochs / width) * (1.001 if seed else 0.999)
    return {"accuracy": 1 - error, "flops": 1e15 * epochs * (3 if width == 8 else 1)}


def test_a_gain_that_costs_more_is_said_to_and_is_dearer_at_equal_accuracy(ask, pretend, capsys):
    pretend(wider_is_better)
    ask("compare --b width=8 --arm lr=1")
    wider, same_cost = (s for s in capsys.readouterr().out.splitlines() if "seed for seed" in s)
    assert re.search(
        "better. But it takes 3.00 times the FLOPs.*speedy-cifar sweep exchange", wider
    )
    assert "But" not in same_cost
    answer = ask("exchange --b width=8 --names narrow wide --epochs 1 2 4 8 --target 0.8")
    narrow, wide = answer["arms"]
    assert (narrow["cost"], wide["cost"]) == pytest.approx((4, 6), rel=0.02)
    assert 1.45 < wide["ratio_interval"][0] < 1.5 < wide["ratio_interval"][1] < 1.55
    assert re.search(
        r"wide: .* PFLOP; 1.5\d .* the cost of narrow: dearer", capsys.readouterr().out
    )
    (ax,) = plots.exchange(answer).axes
    assert [
        line.get_xdata()[-1] for line in ax.lines if line.get_label() in ("narrow", "wide")
    ] == pytest.approx([8, 24])


def test_on_a_gpu_the_cost_is_the_measured_seconds_with_tta(ask, pretend, patch, capsys):
    def timed(epochs, width, **others):
        clocks = {"train_seconds": epochs * width / 4, "eval_seconds": 1.0, "device": "Card 9"}
        return wider_is_better(epochs=epochs, width=width, **others) | clocks | {"flops": 1}

    pretend(timed)
    clock = seconds.Seconds("cpu", compile=False, with_tta=True)
    clock.card, clock.label = "Card 9", "seconds on Card 9"
    patch("clock_for", lambda *_, **__: clock)
    ask("compare --b width=8")
    assert "But it takes 2.00 times the seconds;" in capsys.readouterr().out
    answer = ask("exchange --b width=8 --epochs 1 2 4 8 --target 0.8")
    assert [arm["cost"] for arm in answer["arms"]] == pytest.approx([5, 5], rel=0.02)
    assert any("add --cost flops" in note for note in answer["notes"])
    assert ask("exchange --b width=8 --epochs 1 2 4 8 --cost flops")["unit"] == "PFLOP"


@pytest.mark.parametrize("how", ["--sampler tpe", "--sampler genetic --population 4 --front"])
def test_a_search_climbs_past_divergence_and_reruns_its_finalists(ask, pretend, how):
    @pretend
    def hill(seed, momentum, width, **_):
        if momentum > 0.8:
            raise sc.Diverged("nan")
        accuracy = 0.9 - (momentum - 0.4) ** 2 + width / 1000 + seed % 3 / 10_000
        return {"accuracy": accuracy, "flops": width}

    answer = ask(f"search --space momentum=0:1 width=4,8 --trials 24 {how}")
    assert len(answer["trials"]) == 24 and any(t["values"] is None for t in answer["trials"])
    assert abs(answer["finalists"][0]["settings"]["momentum"] - 0.4) < 0.1
    assert all(min(row["seeds"]) >= 24 for row in answer["finalists"])
    if "--front" in how:
        assert [row["flops"] for row in answer["finalists"]] == [8, 4]
    else:
        assert not set(answer["winner"]["seeds"]) & set(answer["finalists"][0]["seeds"])


def test_with_no_simulator_a_front_of_seconds_is_of_flops(ask, trained, capsys, monkeypatch):
    monkeypatch.setattr(seconds.build, "obstacle", lambda: "the simulated GPU needs Linux")
    question = "search --space epochs=1,3 --trials 2 --finalists 1 --front"
    for words in (question, f"{question} seconds"):
        for seed, trial in enumerate(ask(words)["trials"]):
            made = {(run["seed"], run["hyp"]["epochs"]): run["flops"] for run in trained}
            assert trial["values"][1] == made[seed, trial["settings"]["epochs"]]
    assert capsys.readouterr().err.count("PFLOP, and not seconds, as the simulated GPU needs") == 1


@pytest.mark.slow
def test_a_front_of_seconds_is_simulated_on_a_cpu(ask, trained, capsys, simulator):
    answer = ask("search --space epochs=1,3 --trials 1 --finalists 1 --front seconds")
    assert "simulated A100 seconds" in capsys.readouterr().out
    last = trained[-1]
    counts = last["train_examples"], last["test_examples"]
    sizes = simulated.Sizes(*counts, tuple(last["image_shape"]), len(last["classes"]))
    expected = simulated.estimate(script_of(), last["hyp"], sizes)["train_seconds"]
    assert answer["trials"][0]["values"][1] == answer["finalists"][0]["seconds"] == expected > 0


def test_a_front_of_seconds_is_measured_on_a_gpu(ask, words, trained, monkeypatch, capsys):
    def on(card):  # only the choice of clock believes in it; the runs say that they were on "cpu"
        found = SimpleNamespace(type="cuda"), "fp16"
        monkeypatch.setattr(seconds, "choose_device", lambda *_: found)
        monkeypatch.setattr(seconds, "prepare", lambda _: card)

    question = "search --space epochs=1,2 --trials 1 --front seconds"
    on("cpu")
    answer = ask(question)
    (chosen,) = (trial["settings"]["epochs"] for trial in answer["trials"])
    trial, *reruns = (run["train_seconds"] for run in trained if run["hyp"]["epochs"] == chosen)
    assert answer["seconds_label"] == "seconds on cpu"
    assert answer["trials"][0]["values"][1] == trial
    assert answer["finalists"][0]["seconds"] == pytest.approx(sum(reruns) / 2)
    for card, flag in (("another card", ""), ("cpu", "--compile")):
        on(card)
        capsys.readouterr()
        assert exit_status(lambda flag=flag: sweep.sweep(words(f"{question} {flag}"))) == 2
        one_line(capsys, "timed on cpu, and not on", "; use a new --out")


def test_a_search_takes_up_the_trial_that_was_interrupted(ask, words, patch):
    calls, real = [], sc.train

    def train(*args, **options):
        if options["hyp"]["epochs"] == 1:  # shorter runs only try whether the key has an effect
            calls.append((options["seed"], options["hyp"]["lr"]))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*args, **options)

    patch("train", train)
    question = "search --space lr=1e-4:1e-2:log --trials 4 --finalists 1 --set warmup=0"
    assert exit_status(lambda: sweep.sweep(words(question))) == 130
    ask(question)
    assert [seed for seed, _ in calls[:5]] == [0, 1, 2, 2, 3] and calls[2] == calls[3]
    assert len({lr for _, lr in calls[:5]}) == 4


@pytest.mark.slow
def test_an_edited_copy_is_a_side_with_its_own_settings_and_runs(ask, tmp_path, trained):
    script = written(tmp_path / "mine.py", more=GAIN)
    # Long enough to learn: nets that are all at chance score alike, whatever the edit.
    compare = f"compare --set width=8 batch_size=16 epochs=24 validation=0.4 --b {script}"
    stock, silenced = ask(f"{compare} gain=0")["sides"]
    assert max(silenced["accuracies"]) < min(stock["accuracies"])
    script.write_text(script.read_text().replace('h["gain"] *', "math.nan *"))
    assert ask(compare)["sides"][1]["diverged"] == 2
    assert len(trained) == 4 and len(list(tmp_path.glob("compare-*.json"))) == 2


@pytest.mark.parametrize(
    "question", ["compare --b epochs=2", "search --space epochs=1,2 --trials 2 --finalists 1"]
)
def test_after_an_edit_of_main_every_run_is_made_again_and_the_old_ones_stay(
    ask, trained, tmp_path, patch, question
):
    assert "other code" not in str(ask(question)["notes"])
    count = len(trained)
    ask(question)
    assert len(trained) == count
    edited_main = script_of(written(tmp_path / "main.py", more="EDITED = True"))
    patch("_stock", lambda recipe: edited_main)
    assert "other code" in ask(question)["notes"][-1]
    assert len(trained) == len(Store(tmp_path).records()) > count
    assert {record["source_hash"] for record in trained[count:]} == {edited_main.source_hash}


def test_a_trial_that_raises_does_not_block_its_search(ask, capsys):
    answer = ask("search --space batch_size=1,32 --image-size 16 --trials 4 --finalists 1")
    assert {(t["settings"]["batch_size"], bool(t["values"])) for t in answer["trials"]} == {
        (1, False),
        (32, True),
    }
    assert "(batch_size=1) failed: one image" in capsys.readouterr().err


@pytest.mark.parametrize(
    "first, second, files",
    [
        ("compare --b tta=1", "compare --b tta=1 --runs 3", 1),
        ("compare --b tta=1 --runs 3", "compare --b tta=1", 2),
        ("exchange --epochs 1 2 3", "exchange --epochs 1 2 4", 2),
        ("exchange --epochs 1 2 3", "exchange --epochs 1 2 3 --pass-rate 0.5", 2),
        ("search --space epochs=1:9 --trials 3", "search --space epochs=1:9 --trials 2", 2),
        (
            "search --space epochs=1:9 --trials 3",
            "search --space epochs=1:9 --trials 3 --finalists 1",
            2,
        ),
    ],
)
def test_an_answer_is_replaced_only_by_a_fuller_one(
    ask, tmp_path, monkeypatch, pretend, first, second, files
):
    pretend(lambda seed, epochs, **_: {"accuracy": 0.9 - 0.3 / epochs + seed % 5 / 1000})
    fit = {"needed": None, "needed_interval": [], "grid": [], "draws": []}
    monkeypatch.setattr(sweep.stats, "exchange_rate", lambda *_, **__: fit)
    for question in (first, second, second):
        ask(question)
    assert len(list(tmp_path.glob("*.json"))) == files


@pytest.mark.parametrize(
    "damage", ["{", "[]", '{"seed": 0}', '{"seed": 0, "accuracy": "1", "flops": 1}']
)
def test_a_damaged_stored_run_is_one_line_and_is_made_again(ask, tmp_path, trained, capsys, damage):
    before = ask("compare --b tta=1")
    store = Store(tmp_path)
    key = store.connection.execute(RUNS.select()).first().key
    store.connection.execute(RUNS.update().where(RUNS.c.key == key).values(record=damage))
    after = ask("compare --b tta=1")
    assert after["paired"] == before["paired"] and len(trained) == 5
    assert capsys.readouterr().err.count("is not whole") == 1


@pytest.mark.parametrize(
    "text, said",
    [
        ("compare --b widht=8", "did you mean 'width'"),
        ("compare --b tta=1 --arm tta=1", "the same code and settings"),
        ("compare --b epochs=1", "the same code and settings"),
        ("compare --b muon_lr=0.1", "muon_lr is a setting of fast.py"),
        ("compare --set cutmix=0 cutmix_from=0.5 --b tta=1", "cutmix_from has no effect"),
        ("search --space grow_until=0.1:0.9 --set start_scale=1", "grow_until has no effect"),
        ("compare --b width", "KEY=VALUE"),
        ("compare --b width=wide", "int"),
        ("search --space momentun=0:1", "did you mean 'momentum'"),
        ("search --space lr=1:0.1", "LOW:HIGH"),
        ("search --space lr=0.1:1 --set validation=0", "test set"),
        ("compare --b validation=0", "different images"),
        ("compare --b nowhere.py", "nowhere.py"),
        (f"compare --b {ROOT / 'speedy_cifar/lab/stats.py'}", "a copy of today's main.py"),
        ("compare --b tta=1 --runs 1000000", "at most"),
        (f"compare --b tta=1 --seed {'9' * 20}", "at most"),
        ("compare --b one.py two.py", "--arm two.py"),
        ("compare", "needs --b"),
        ("compare --b tta=1 --names one", "2 different names"),
        ("compare --b winner=nobody", "has the name 'nobody'"),
        ("search --space tta=1,2 --trials 1000000", "at most"),
        ("ablate --tricks muon", "not a trick in use"),
        ("exchange --epochs 1 2", "three"),
        ("exchange --epochs 1 2 3 --b epochs=4", "leave epochs= out"),
        ("ablate --storage mysql://x", "--storage"),
        ("ablate --storage postgresql://me:secret@/db?host=/no/such/socket", "--storage"),
    ],
)
def test_bad_input_is_one_line(words, capsys, text, said):
    assert exit_status(lambda: sweep.sweep(words(text))) == 2
    assert "secret" not in one_line(capsys, said)


@pytest.fixture
def postgres():
    if not (url := os.environ.get("SPEEDY_TEST_POSTGRES")):
        pytest.skip("SPEEDY_TEST_POSTGRES is not set")
    url, name = sql.make_url(url), f"speedy_{uuid.uuid4().hex}"
    engine = sql.create_engine(
        url.set(drivername="postgresql+psycopg"), isolation_level="AUTOCOMMIT"
    )
    with engine.connect() as server:
        server.execute(sql.text(f"CREATE DATABASE {name}"))
        yield url.set(database=name).render_as_string(hide_password=False)
        server.execute(sql.text(f"DROP DATABASE {name} WITH (FORCE)"))


WORKER = """import os, sys, time
sys.path.insert(0, {root!r})
from lab import sweep
from speedy_cifar.lab import common, runner

def train(*args, real=runner.train, **options):
    if options["hyp"]["epochs"] < 1:  # it only tries whether the key has an effect
        return real(*args, **options)
    with open({log!r}, "a") as log:
        print(os.getpid(), options["seed"], file=log)
    while not os.path.exists({log!r} + ".go") and options["seed"] >= 2:
        time.sleep(0.05)
    return real(*args, **options)

runner.train = train
common.run_command(sweep.sweep)
"""


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True], ids=["file", "postgres"])
def test_two_workers_share_a_study_and_one_is_killed(request, words, tmp_path, shared):
    url, log = request.getfixturevalue("postgres") if shared else None, tmp_path / "log"
    (script := tmp_path / "worker.py").write_text(WORKER.format(root=str(ROOT), log=str(log)))
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --".split()
    question = words("search --space lr=1e-4:1e-2:log --trials 6 --finalists 1 --set warmup=0")
    question += ["--storage", url] if shared else []
    command = [sys.executable, *(torchrun if shared else []), script, *question]
    log.touch()
    with contextlib.ExitStack() as stack:  # a launcher each, as on two machines
        workers = [stack.enter_context(subprocess.Popen(command)) for _ in range(2)]
        for worker in workers:
            stack.callback(worker.terminate)
        while len(log.read_text().splitlines()) < 4:  # two runs are done; each worker is in another
            assert all(worker.poll() is None for worker in workers)
            time.sleep(0.1)
        victim, lost = map(int, log.read_text().splitlines()[3].split())
        os.kill(victim, signal.SIGKILL)
        (tmp_path / "log.go").touch()
        assert sorted(worker.wait(180) == 0 for worker in workers) == [False, True]
    seeds = [int(line.split()[1]) for line in log.read_text().splitlines()]
    assert sorted(seed for seed in seeds if seed < 6) == sorted([*range(6), lost])
    assert len(Store(tmp_path, url).connection.execute(RUNS.select()).all()) == 2 + 6 + 2 + 2
    (answer,) = tmp_path.glob("search-*.json")
    assert [bool(trial["values"]) for trial in json.loads(answer.read_text())["trials"]] == [
        True
    ] * 6
