"""Write DIR/report.html about whatever DIR holds, and its figures and tables into DIR/report/."""

import base64
import contextlib
import functools
import html
import io
import json
import re
import statistics
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from speedy_cifar import BadInput, migrations
from speedy_cifar.command import Parser
from speedy_cifar.hyperparameters import describe, settings
from speedy_cifar.lab import common
from speedy_cifar.lab.exports import as_csv, as_latex, one_number_a_cell
from speedy_cifar.messages import Refusal, blame, escaped, say, show
from speedy_cifar.runs.checkpoints import read_checkpoint, write_whole
from speedy_cifar.runs.records import digest, read_results, target

with common.lab_extra():
    import matplotlib
    from matplotlib.figure import Figure

    from speedy_cifar.lab import plots, tables

QUESTIONS = {
    "compare": "Is the second setting better?",
    "ablate": "What is each trick worth?",
    "exchange": "What does each accuracy cost?",
    "search": "What did the search find?",
    "prune": "Does pruning by difficulty beat pruning at random?",
}
GALLERIES = {
    "hardest": "Which images are the hardest?",
    "mislabelled": "Which labels are likely to be wrong?",
}
RUNS_FIGURES = "runs", "accuracy (95% interval)", "deviation in points", "target", "passed"
HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1"><style>
body { font: 16px/1.45 system-ui, sans-serif; color: #1c1c1c; background: white;
  max-width: 1150px; margin: auto; padding: 0 16px 40px; overflow-wrap: break-word }
h2 { border-top: 1px solid #ddd; padding-top: 20px; margin-bottom: 0 }
section { display: grid; gap: 20px 32px; align-items: start;
  grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)) }
figure { margin: 0 } figcaption { font-weight: 600 } img { width: 100% }
.table { overflow-x: auto; margin-bottom: 12px }
strong { white-space: pre-line }
table { border-collapse: collapse; font-size: 14px }
th, td { text-align: left; padding: 3px 12px 3px 0; border-bottom: 1px solid #eee }
</style>"""


def escape(text: str) -> str:
    """A name stays text on the page, and its control characters do not reach a terminal by it."""
    return html.escape("\n".join(map(escaped, text.split("\n"))))


class Part(NamedTuple):
    html: str = ""
    files: dict[str, bytes] = {}  # the same for a paper, by the ends of their names


def picture(question: str, figure: Figure | None) -> Part:
    if figure is None:
        return Part()
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph")
        figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
    codes = {
        code for warning in caught for code in re.findall(r"Glyph (\d+)", str(warning.message))
    }
    if letters := "".join(sorted(chr(int(code)) for code in codes)):
        way_out = "set font.family in a matplotlibrc, or use other names"
        say(f'The font in the PDF of "{question}" lacks {letters[:20]}; {way_out}.')
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    name, caption = "-".join(re.findall(r"\w+", question.lower())), escape(question)
    inside = f'<figcaption>{caption}</figcaption><img alt="{caption}" src="{source}">'
    return Part(f"<figure>{inside}</figure>", {f"-{name}.pdf": pdf.getvalue()})


def table(rows: list[list[str]], below: str = "", name: str = "") -> Part:
    def line(row: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"

    body = line(rows[0], "th") + "".join(line(row, "td") for row in rows[1:])
    whole = f'<div><div class="table"><table>{body}</table></div>{below}</div>'
    return Part(
        whole, {f"{name}.csv": as_csv(one_number_a_cell(rows)), f"{name}.tex": as_latex(rows)}
    )


def section(title: str, text: str, *parts: Part) -> Part:
    body = "".join(part.html for part in parts)
    files = {name: content for part in parts for name, content in part.files.items()}
    return Part(f"<h2>{escape(title)}</h2><p>{escape(text)}</p><section>{body}</section>", files)


usual_settings = functools.cache(settings)


def setting_of(record: dict[str, Any]) -> str:
    recipe = record.get("recipe", "speedy")
    usual, h = usual_settings(migrations.recipe_of(record)), migrations.settings_of(record)
    changed = {key: value for key, value in h.items() if value not in (usual.get(key), None)}
    what = [
        record.get("arm"),
        record.get("data"),
        recipe,
        describe(changed),
        record.get("precision"),
    ]
    own = [f"{piece}={name}" for piece, name in record.get("own", {}).items()]
    if record.get("custom") and not own:
        own = ["own model or optimizer"]
    if record.get("stopped"):
        own.append(f"stopped after {record.get('steps')} steps")
    return ", ".join(str(word) for word in [*what, *own] if word)


def circumstances(record: dict[str, Any], files: Collection[str]) -> dict[str, str]:
    """All else that must be equal for runs to be pooled, in words. All of them read `files`."""
    exact, code = record["hyp"], str(record.get("source_hash"))  # `setting_of` rounds its numbers
    return {
        "images": "x".join(map(str, record.get("image_shape", ()))),
        "data": digest([record.get("data_hash"), record.get("classes")])[:8],
        "code": code if code.startswith("unknown") else code[:8],
        "files": digest({name: record["files"][name] for name in files})[:8],
        "torch": str(record.get("versions", {}).get("torch")),
        "settings": digest(exact)[:8],
    }


def pooled(records: list[dict[str, Any]]) -> plots.Groups:
    """Runs that differ only by seed, each seed once. A name says what sets its runs apart."""
    alike: dict[str, list[dict[str, Any]]] = {}
    for number, record in enumerate(records, 1):
        alone = f", run {number}" if record.get("custom") else ""  # its code is not known
        alike.setdefault(setting_of(record) + alone, []).append(record)
    groups: dict[str, dict[Any, dict[str, Any]]] = {}
    for setting, runs in alike.items():
        files = set.intersection(*(set(run.get("files", ())) for run in runs))
        facts = [circumstances(run, files) for run in runs]
        telling = [key for key in facts[0] if len({fact[key] for fact in facts}) > 1]
        for run, fact in zip(runs, facts, strict=True):
            name = ", ".join([setting, *(f"{key} {fact[key]}" for key in telling)])
            groups.setdefault(name, {})[run.get("seed", id(run))] = run
    return {name: list(by_seed.values()) for name, by_seed in groups.items()}


def curves(groups: plots.Groups) -> list[Part]:
    accuracy = plots.learning_curves(groups, "accuracy_no_tta", "accuracy without TTA (%)", 100)
    loss = plots.learning_curves(groups, "train_loss", "smoothed training loss")
    return [
        picture("How fast does accuracy rise?", accuracy),
        picture("Is the loss still falling?", loss),
    ]


def runs_section(records: list[dict[str, Any]], title: str = "Runs") -> Part:
    by_setting = pooled(records)
    text = "Lines are means over the seeds; bands are their 95% intervals."
    if repeats := len(records) - sum(map(len, by_setting.values())):
        text += f" A seed that was run again counts once, by its last run; {repeats} left out."
    if len({record.get("source_hash") for record in records}) > 1:
        text += " These runs are of different code, so each version has its own rows."
    groups, rows = {}, [["", "setting", *RUNS_FIGURES]]
    for number, (setting, runs) in enumerate(by_setting.items(), 1):
        scores = [run["accuracy"] for run in runs]
        groups[f"#{number}"] = runs
        accuracy = tables.with_interval(scores) if scores[1:] else f"{scores[0]:.2%}"
        deviation = f"{100 * statistics.stdev(scores):.2f}" if scores[1:] else ""
        aim = target(runs[0])
        passed = [f"{aim:.0%}", str(sum(score >= aim for score in scores))] if aim else ["", ""]
        rows.append([f"#{number}", setting, str(len(runs)), accuracy, deviation, *passed])
    rows = rows if plots.targets(groups) else [row[:-2] for row in rows]
    if len(groups) > plots.MOST_SHOWN:
        text += f" The figures show the {plots.MOST_SHOWN} most accurate settings."
        groups = plots.most_accurate(groups, plots.MOST_SHOWN)
    aims = " or ".join(f"{aim:.0%}" for aim in plots.targets(groups))
    question = f"Do the runs pass {aims}?" if aims else "How far apart are the runs?"
    return section(
        title,
        text,
        table(rows),
        picture(question, plots.accuracies(groups)),
        *curves(groups),
    )


def filters_picture(weights: Any) -> Part:
    return picture("Which patterns does the whitening amplify?", weights and plots.filters(weights))


def file_section(path: Path) -> Part:
    if path.suffix == ".pt":
        weights = read_checkpoint(path)["weights"]
        return section("Checkpoint", path.name, filters_picture(common.whitening_filters(weights)))
    answer = json.loads(path.read_bytes())
    if answer["format"] > common.FORMAT:
        raise Refusal("it is in a newer format; update speedy-cifar")
    if (kind := answer["kind"]) == "dynamics":
        counts = answer["confusion"]  # None with very many classes
        matrix = plots.confusion(counts, answer["classes"]) if counts else None
        layers = (
            picture(question, plots.layers_by_time(answer["samples"], measure))
            for measure, (question, *_) in plots.MEASURES.items()
        )
        first = picture("Which classes are mistaken for which?", matrix)
        parts = first, filters_picture(answer["filters"]), *layers
        return section("Inside one run", answer["setting"], *parts)
    notes = "".join(f"<p>{escape(note)}</p>" for note in answer.get("notes", ()))
    if kind == "collect":
        galleries = (
            picture(question, plots.gallery(answer[key])) for key, question in GALLERIES.items()
        )
        text = f"{answer['setting']}. {tables.collection(answer)}"
        return section("Single images", text, *galleries, Part(notes))
    rows, conclusion = tables.TABLES[kind](answer)
    words = table(rows, below=f"<strong>{escape(conclusion)}</strong>{notes}")
    plot = picture(QUESTIONS[kind], getattr(plots, kind)(answer))
    more = [
        picture(f"How does accuracy depend on {key}?", plots.sensitivity(answer, key))
        for key in answer.get("space", ())
    ]
    if kind == "compare":
        histories = {tables.name_of(side): side.get("histories", ()) for side in answer["sides"]}
        more = curves({name: [{"history": h} for h in its] for name, its in histories.items()})
    if kind == "exchange" and "arms" in answer:
        more = [table(tables.costs(answer), name="-costs")]
    title = kind.capitalize() + (f": {answer['name']}" if answer.get("name") else "")
    return section(title, answer["setting"], plot, words, *more)


def unanswered(swept: list[dict[str, Any]], folder: Path) -> list[dict[str, Any]]:
    """The runs of sweeps that no answer shows."""
    shown, has_old_answers = set[str](), False  # those of 0.3.0 do not list their runs
    for path in (path for kind in QUESTIONS for path in folder.glob(f"{kind}-*.json")):
        with contextlib.suppress(BadInput), blame(path):  # its own section tells of that
            keys = json.loads(path.read_bytes()).get("run_keys")
            shown, has_old_answers = shown | set(keys or ()), has_old_answers or keys is None
    left = [run for run in swept if str(run.get("run")) not in shown]
    return [run for run in left if "files" in run or not has_old_answers]


def sections(folder: Path) -> Iterator[tuple[str, Part]]:
    """Each with the name that its files start with."""
    records = read_results(folder / "results.jsonl", runs_only=True)
    if single := [record for record in records if "arm" not in record]:
        yield "runs", runs_section(single)
    if swept := unanswered([record for record in records if "arm" in record], folder):
        yield "unfinished", runs_section(swept, "Runs of unfinished sweeps")
    kinds = "dynamics", "collect", *QUESTIONS
    paths = [p for kind in kinds for p in sorted(folder.glob(f"{kind}-*.json"))]
    for path in paths + sorted(folder.glob("*.pt"))[:1]:  # seeds share their whitening
        try:
            with blame(path.name):
                yield path.stem, file_section(path)
        except BadInput as error:
            say(f"Left out: {error}")
            yield path.stem, section("Left out", str(error))


def report(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR", help="the --out of earlier commands")
    folder = parser.parse_args(argv).folder
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder; give the --out of an earlier command")
    with matplotlib.rc_context(plots.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser has fonts that matplotlib lacks
        parts = list(sections(folder))
    body = "\n".join(part.html for _, part in parts) or "<p>Nothing is recorded here yet.</p>"
    title = escape(f"speedy-cifar: {folder.resolve().name}")
    page = f"{HEAD}<title>{title}</title><h1>{title}</h1>\n{body}</html>\n"
    write_whole(folder / "report.html", page.encode(errors="replace"))
    (folder / "report").mkdir(exist_ok=True)
    for name, part in parts:
        for ending, content in part.files.items():
            write_whole(folder / "report" / (name + ending), content)
    show(f"Wrote {folder / 'report.html'}, and its figures and tables into {folder / 'report'}")


if __name__ == "__main__":
    common.run_command(report)
