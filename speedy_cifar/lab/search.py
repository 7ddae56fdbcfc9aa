"""Search keys of `hyp` with Optuna, then run the finalists again on fresh seeds."""

import argparse
from typing import Any

import optuna
import sqlalchemy
from optuna.trial import FrozenTrial, TrialState

from speedy_cifar import BadInput, Diverged
from speedy_cifar.hyperparameters import describe, refuse_idle
from speedy_cifar.lab.common import parse_value, split_pair
from speedy_cifar.lab.runner import Runner, outcome
from speedy_cifar.lab.seconds import clock_for
from speedy_cifar.messages import brief, say
from speedy_cifar.presets import Hyp
from speedy_cifar.runs.records import digest
from speedy_cifar.scripts import script_for

Space = dict[str, dict[str, Any]]


def parse_space(pairs: list[str], shared: Hyp) -> Space:
    """KEY=LOW:HIGH, KEY=LOW:HIGH:log or KEY=A,B,C."""
    space: Space = {}
    for key, text in map(split_pair, pairs):
        if key == "recipe":
            space[key] = {"choices": [script_for(name)[0] for name in text.split(",")]}
            continue
        if key == "validation":
            raise BadInput("validation decides what is scored; fix it with --set")
        if ":" not in text:
            space[key] = {
                "choices": [parse_value(key, choice, shared) for choice in text.split(",")]
            }
            continue
        low, high, *rest = text.split(":")
        ends, log = [parse_value(key, end, shared) for end in (low, high)], rest == ["log"]
        ranged = type(ends[0]) in (int, float) and key != "tta"
        if not ranged or ends[0] >= ends[1] or (rest and not (log and ends[0] > 0)):
            raise BadInput(f"write {key} as LOW:HIGH, LOW:HIGH:log (above 0) or A,B,C")
        space[key] = {"low": ends[0], "high": ends[1], "log": log}
    return space


def suggest(trial: optuna.Trial, space: Space) -> Hyp:
    def one(key: str, values: dict[str, Any]) -> Any:
        if "choices" in values:
            return trial.suggest_categorical(key, values["choices"])
        return (trial.suggest_int if type(values["low"]) is int else trial.suggest_float)(
            key, **values
        )

    return {key: one(key, values) for key, values in space.items()}


def make_sampler(args: argparse.Namespace, number: int) -> optuna.samplers.BaseSampler:
    """Seeded by the trial, or every worker and every resumption would suggest the same points."""
    seed = int(digest([args.seed, number])[:8], 16)
    if args.sampler == "genetic":
        return optuna.samplers.NSGAIISampler(population_size=args.population, seed=seed)
    return optuna.samplers.TPESampler(constant_liar=True, seed=seed)


def finalists(trials: list[FrozenTrial], count: int, front: bool) -> list[Hyp]:
    """The best few; or on a front, a few spread from its most accurate end to its cheapest."""
    kept: list[FrozenTrial] = []
    for trial in sorted(trials, key=lambda t: (-t.values[0], t.values[-1])):
        beaten = front and kept and trial.values[1] >= kept[-1].values[1]
        if not beaten and all(trial.params != other.params for other in kept):
            kept.append(trial)
    if front and len(kept) > count > 1:
        kept = [kept[round(i * (len(kept) - 1) / (count - 1))] for i in range(count)]
    return [trial.params for trial in kept[:count]]


def _refuse_keys_without_effect(runner: Runner, ends: dict[str, list[Any]]) -> None:
    """A key's values must differ in some run, with the other keys at their first or last values."""

    def all_alike(key: str, others: Hyp) -> bool:
        first, *rest = (others | {key: value} for value in ends[key])
        try:
            return all(runner.have_same_outcome(first, other, publish=False) for other in rest)
        except (OSError, sqlalchemy.exc.SQLAlchemyError):
            raise
        except Exception:  # a value that fails has an effect, which its trial will report
            return False

    corners = [{key: values[end] for key, values in ends.items()} for end in (0, -1)]
    # Short runs nearly always differ, which spares the whole ones.
    short = [corners[0] | {"epochs": runner.hyp(corners[0])["epochs"] / 10}]
    for key in (key for key in ends if len(ends[key]) > 1):
        if all(all_alike(key, others) for others in short + corners):
            problem = f"every value of {key} trains the very same weights, so it has no effect"
            raise BadInput(f"{problem}; check that the script reads it")


def search(runner: Runner, args: argparse.Namespace) -> dict[str, Any]:
    space, store = parse_space(args.space, runner.base), runner.store
    if not runner.hyp({})["validation"]:
        raise BadInput("a search never scores on the test set; set validation above 0")
    ends = {k: v.get("choices") or [v["low"], v["high"]] for k, v in space.items()}
    corners = [runner.hyp({key: value}) for key in ends for value in ends[key]]
    refuse_idle([*runner.base, *space], corners)
    _refuse_keys_without_effect(runner, ends)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    seconds = clock_for(runner.device, args.compile) if args.front == "seconds" else None
    front = seconds.label if seconds else bool(args.front)  # a study has one kind of cost
    name = digest(
        [runner.key({}, args.seed), space, args.sampler, args.population, front, args.score]
    )
    directions: Any = ["maximize", "minimize"] if args.front else ["maximize"]
    storage = store.optuna_storage()

    def key_of(changes: Hyp, number: int) -> str:
        return runner.key(changes, args.seed + number)

    while True:
        with store.lock(name):
            study = optuna.create_study(
                storage=storage, study_name=name, directions=directions, load_if_exists=True
            )
        scored = study.get_trials(states=[TrialState.COMPLETE])
        if all(t.user_attrs.get("run") == key_of(t.params, t.number) for t in scored):
            break
        name = digest(name)  # a file that its trials read has changed, so it starts anew
    study_id = storage.get_study_id_from_name(name)

    def done(number: int) -> bool:
        try:
            trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, number)
        except KeyError:
            return False
        return storage.get_trial(trial_id).state.is_finished()

    problems: dict[int, str] = {}  # by trial, why it has no score

    def values_of(number: int, changes: Hyp) -> list[float] | None:
        try:
            record = runner.one(changes, args.seed + number)
        except (OSError, sqlalchemy.exc.SQLAlchemyError):
            raise  # the fault is not the trial's
        except Exception as error:
            problems[number] = brief(error)
            say(f"Trial {number} ({describe(changes)}) failed: {problems[number]}")
            return None
        if "diverged" in record:
            problems[number] = record["diverged"]
            return None
        price = seconds.of(record) if seconds else record["flops"]
        score = -record["tempered_loss"] if args.score == "loss" else record["accuracy"]
        return [score, price][: len(directions)]

    def do(number: int) -> None:
        study.sampler = make_sampler(args, number)
        with store.lock(name):
            while len(study.get_trials(deepcopy=False)) <= number:
                study.ask()
            # A trial that a killed worker left is taken up again, with the values that it has.
            trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, number)
            changes = suggest(trial := optuna.Trial(study, trial_id), space)
        if values := values_of(number, changes):
            trial.set_user_attr("run", key_of(changes, number))
            study.tell(trial, values)
        else:  # TPE steers away from pruned trials, but forgets failed ones
            study.tell(trial, state=TrialState.PRUNED)

    store.share_out("Trials", [f"{name} {n}" for n in range(args.trials)], do, done)
    trials = study.get_trials()[: args.trials]
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    # This also publishes those of other workers and of earlier commands.
    accuracies = {
        t.number: runner.one(t.params, args.seed + t.number)["accuracy"] for t in complete
    }
    chosen, fresh = finalists(complete, args.finalists, args.front), args.seed + 10**6
    seeds = range(fresh, fresh + args.runs)
    rows = []
    for changes, records in zip(chosen, runner.many("Finalists", chosen, seeds), strict=True):
        timed = {"seconds": seconds.mean(records)} if seconds else {}
        rows.append({"settings": changes, **outcome(records), **timed})
    steady = [row for row in rows if not row["diverged"]]
    if not steady:
        cause = f" ({problems[min(problems)]})" if problems else ""
        raise Diverged(f"every trial or finalist failed{cause}; search other values")
    winner = None
    if not args.front:  # the best of several reruns is a little lucky too, so measure it once more
        by_loss = min(steady, key=lambda row: sum(row["losses"]))
        by_accuracy = max(steady, key=lambda row: row["mean"])
        best = (by_loss if args.score == "loss" else by_accuracy)["settings"]
        (records,) = runner.many("Winner", [best], range(2 * fresh, 2 * fresh + args.runs))
        winner = {"settings": best, **outcome(records)}
    tried = [
        {"settings": trial.params, "values": trial.values, "accuracy": accuracies.get(trial.number)}
        for trial in trials
    ]
    answer = {"name": args.name, "shared": runner.base, "space": space, "score": args.score}
    answer |= {"trials": tried, "finalists": rows, "winner": winner}
    return answer | ({"seconds_label": seconds.label} if seconds else {})
