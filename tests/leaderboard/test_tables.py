"""A paper's tables: their figures, what is bold, and that pdflatex fits them on the page."""

import csv
import json
import re
import shutil
import statistics
import subprocess

import pytest

from lidbench import UserError
from lidbench.bench.api.paper import table
from lidbench.bench.cli import main
from lidbench.leaderboard.comparison.board import load_board
from lidbench.leaderboard.site import build
from lidbench.leaderboard.typesetting.latex import latex
from lidbench.leaderboard.typesetting.spelling import Spelling
from lidbench.leaderboard.typesetting.tables import Cell, Heading, Table
from lidbench.leaderboard.typesetting.widths import COLUMN_PT
from lidbench.leaderboard.typesetting.wrapping import shortened, wrapped

from .synthetic import clip_table, make_run

LONG = "my-lab/multilingual-encoder-large-v2-pretrained-on-everything-checkpoint-{}0000"
NAMES = [
    "модель", "model", "模型甲", "模形甲", "نموذج-عربي", "😀", "Straße-é", "(a)", "[b]", "*c",
    "&%$#_{}~^\\\"<>|`--", "W" * 90, *map(LONG.format, range(36)),
]  # fmt: skip
needs_pdflatex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is absent")


def stored(run_dir, split="test", metric="accuracy"):
    return json.loads((run_dir / "result.json").read_text())["metrics"][split][metric]


def cells(*folders, field="value", **options):
    return {(c["row"], c["column"]): c[field] for c in table(*folders, **options)["cells"]}


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder, splits = tmp_path_factory.mktemp("many"), {"test": clip_table(100, 20)}
    for number, name in enumerate(NAMES):
        facts = {"upstream.saw_language_labels": number % 2 == 0}
        make_run(folder, name, 0.5 + number / 16, splits=splits, facts=facts)
    return folder


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """The folder, and its runs by upstream, layer and seed."""
    folder = tmp_path_factory.mktemp("swept")
    return folder, {
        (name, layers, seed): make_run(folder, name, skill, layers=layers, seed=seed)
        for name, own in {"a": (3.0, 0.5, 2.9), "b": (0.5, 3.0, 0.6)}.items()
        for layers, skill in zip(("10", "2", "weighted"), own, strict=True)
        for seed in (1, 2)
    }


def faults(folder, options, *inputs):
    body = "".join(rf"Text. \input{{{name}}}\clearpage " for name in inputs)
    (folder / "paper.tex").write_text(
        rf"\documentclass[{options}]{{article}}\usepackage{{booktabs}}"
        rf"\begin{{document}}{body}\end{{document}}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    subprocess.run(command, cwd=folder, capture_output=True, check=False)
    log = (folder / "paper.log").read_text(errors="replace")
    assert "Output written" in log
    # A .pk font is a bitmap, which publishers refuse.
    return re.findall(r"Overfull.*|Float too large.*|Missing character.*|\n! .*|\d+pk>", log)


@pytest.fixture(scope="module")
def written(many, demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tex")
    table(many, out=folder / "many.tex")
    table(
        many, out=folder / "column.tex", width="column", caption=f"50% of {'W' * 80} & 模型. " * 3
    )
    table(demo, out=folder / "metrics.tex", metrics="accuracy,cavg,eer,uar", spread="interval")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "_write_figures", lambda *_: [])
        patch.setattr(build, "write_row_pages", lambda *_: None)
        build.build_site([many, demo], folder / "site")
    headings = [
        Heading(f"{name}@noise-10db", NAMES[n // 5 + 9]) for n, name in enumerate(NAMES[:22])
    ]
    number = Cell("100.0", True, "± 10.0", "†‡")
    body = [[Cell(" ".join(NAMES[n:]), marks="§¶¤«¬°^*"), *[number] * 22] for n in range(12)]
    hard = Table("Hard", "", "tab:hard", [Heading("System"), *headings], body, notes=NAMES * 3)
    (folder / "hard.tex").write_text(latex([hard]) + latex([hard], COLUMN_PT))
    small = Table(
        "Small", "", "tab:small", [Heading("System"), Heading("test")], [[number] * 2] * 30
    )
    (folder / "floats.tex").write_text(latex([small] * 30))
    return folder


@needs_pdflatex
@pytest.mark.parametrize("options", ["onecolumn", "twocolumn"])
def test_every_table_compiles_and_fits(written, options):
    inputs = "many", "column", "metrics", "site/leaderboard", "hard", "floats"
    assert faults(written, options, *inputs) == []


@needs_pdflatex
def test_a_table_for_a_wider_page_is_seen_to_stick_out(many, tmp_path):
    table(many, out=tmp_path / "wide.tex", width="40cm")
    assert "Overfull" in faults(tmp_path, "onecolumn", "wide")[0]


def test_a_split_table_keeps_every_row_its_size_of_type_and_names_that_differ(written):
    text = (written / "many.tex").read_text()
    rows = re.findall(r"^(.*) & (?:\\textbf\{)?\d+\.\d", text, re.MULTILINE)
    names = {re.sub(r"\\textsuperscript.*\$\}", "", row) for row in rows}
    assert len(names) == len(rows) == len(NAMES) + 2
    assert min(map(int, re.findall(r"\\fontsize\{(\d+)", text))) == 8
    assert text.count(r"\label{tab:many}") == 1 and r"\ref{tab:many}, continued" in text
    assert re.search(r"^% moxingjia\\#\w+ stands for 模型甲$", text, re.MULTILINE)
    assert all(line.isascii() for line in text.splitlines() if line[:1] != "%")


def test_words_that_differ_are_spelt_differently():
    spell = Spelling(["模型甲 leads 模形甲, model and модель.", "большая"], str.isascii)
    assert len({spell(name) for name in NAMES[:4]}) == 4
    assert (spell("model"), spell("большая")) == ("model", "bolshaya")
    assert spell("(模形甲).") == f"({spell('模形甲')})."


@pytest.mark.parametrize(
    "names",
    [[LONG.format(n) for n in (1, 2)], [f"{LONG} pca={n} {LONG}" for n in (8, 9)],
     [f"{LONG}{a}{LONG}{b}{LONG}{c}{LONG}" for a in "xy" for b in "xy" for c in "xy"]],
)  # fmt: skip
def test_shortened_names_fit_and_differ(names):
    texts = shortened(names, 20, 2, len).values()
    assert len(set(texts)) == len(names)
    assert all(len(lines := wrapped(t, 20, len)) <= 2 and max(map(len, lines)) <= 20 for t in texts)
    assert names[2:] or not any("#" in text for text in texts)


def test_bold_is_the_boards_own_verdict(many):
    (ranking,) = load_board([many]).benchmarks[0].rankings
    bold = [row for (row, _), is_best in cells(many, field="best").items() if is_best]
    assert 1 < len(bold) < len(NAMES)
    assert set(bold) == {entry.name for entry in ranking.contenders}


def test_splits_stand_side_by_side_and_too_few_voices_have_no_best(demo, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["table", str(demo)])
    printed = capsys.readouterr().out
    assert r"| System | test\_ood | test |" in printed
    assert re.search(r"\| whisper-base \| [\d.]+ ± [\d.]+ \| \*\*[\d.]+\*\* ± ", printed)
    assert "only 2 speakers" in printed and "heard some voices of test." in printed


def test_rows_and_columns_are_renamed_and_the_notes_follow(demo, swept, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["table", str(swept[0]), "--name", "a layers=2=A & co", "--name", "test=Radio"])
    printed = capsys.readouterr().out
    assert r"| A \& co |" in printed and "| System | Radio |" in printed
    assert "a layers=2" not in printed
    made = table(demo, names={"test": "test_ood", "test_ood": "test"})
    assert "Training has heard some voices of test_ood." in made["notes"]


def test_a_keys_values_are_rows_in_order_with_the_seeds_mean_and_deviation(swept, tmp_path):
    folder, runs = swept
    made = table(folder, rows="layers", out=tmp_path / "t.csv")
    with (tmp_path / "t.csv").open() as file:
        lines = list(csv.DictReader(file))
    assert [line["layers"] for line in lines] == ["2", "10", "weighted"]
    for line in lines:
        for name in "ab":
            values = [stored(runs[name, line["layers"], seed]) for seed in (1, 2)]
            assert float(line[f"{name}.value"]) == pytest.approx(statistics.mean(values))
            assert float(line[f"{name}.sd"]) == pytest.approx(statistics.stdev(values))
    bold = {(cell["column"], cell["row"]) for cell in made["cells"] if cell["best"]}
    assert bold == {("a", "10"), ("a", "weighted"), ("b", "2")}


def test_another_metric_is_tested_in_its_own_direction(swept):
    folder, runs = swept
    made = table(folder, metrics="cavg", only={"upstream": "b"})
    first = made["cells"][0]
    assert [cell["row"] for cell in made["cells"] if cell["best"]] == ["b layers=2"]
    values = [stored(runs["b", "2", seed], metric="cavg") for seed in (1, 2)]
    assert first["low"] < first["value"] == pytest.approx(statistics.mean(values))
    assert "Lower is better" in made["caption"]
    made = table(folder, metrics="cavg", caption="Mine")
    assert made["caption"] == "Mine."
    assert re.match("Mean ± .* Bold marks .* Lower is better", made["notes"][0])


def test_a_selections_trials_are_rows_and_share_no_cell_with_plain_runs(tmp_path):
    keys = {"candidates": ["layers=1", "layers=2"]}
    runs = [make_run(tmp_path, "a", int(layers), layers=layers, **keys) for layers in "12"]
    assert list(cells(tmp_path, rows="layers").values()) == list(map(stored, runs))
    make_run(tmp_path, "a", 3, layers="2", seed=2)
    assert len(cells(tmp_path, rows="layers")) == 3


@pytest.fixture(scope="module")
def selected(tmp_path_factory):
    """Dev chooses layer 1 and test would choose 0; and the runs by layer."""
    folder, candidates = tmp_path_factory.mktemp("selected"), [f"layers={n}" for n in "012"]
    return folder, {
        layers: make_run(
            folder, "a", {"test": test, "dev": dev}, layers=layers, candidates=candidates
        )
        for layers, test, dev in (("0", 3, 1), ("1", 1, 3), ("2", 2, 2))
    }


def marked(made, field):
    return [cell["row"] for cell in made["cells"] if cell[field]]


def test_devs_choice_is_marked_beside_the_best_on_test(selected, swept, tmp_path):
    made = table(selected[0], rows="layers")
    assert (marked(made, "best"), marked(made, "dev_choice")) == (["0"], ["1"])
    assert "| 1 • |" in made["markdown"] and "choose on test" in made["markdown"]
    assert marked(table(swept[0]), "dev_choice") == ["a layers=10", "b layers=2"]
    assert not table(swept[0], rows="upstream")["notes"]
    for layers in "12":
        facts = {"data.splits.dev.speakers_seen_in_train": 30}
        make_run(tmp_path, "a", {"test": 2, "dev": int(layers)}, layers=layers, facts=facts)
    made = table(tmp_path, rows="layers")
    assert not marked(made, "dev_choice") and "dev cannot choose" in made["markdown"]


def test_only_keeps_trials_that_dev_did_not_choose(selected, tmp_path):
    folder, runs = selected
    assert cells(folder, only={"layers": 0}) == {("a", "test"): stored(runs["0"])}
    assert table(folder, only={"layers": 0})["caption"].count("with layers=0.") == 1
    assert list(cells(folder, only={"layers": "0,2"}).values()) == [stored(runs["2"])]
    assert cells(folder, rows="layers", only={"layers": "0,1"}) == {
        (layers, "test"): stored(runs[layers]) for layers in "01"
    }
    runs = {
        (name, lr): make_run(tmp_path, name, 3 if lr == best else 1, train={"lr": lr})
        for name, best in (("a", 0.1), ("b", 0.01))
        for lr in (0.1, 0.01)
    }
    assert cells(tmp_path, only={"train.lr": "1e-2"}) == {
        (name, "test"): stored(runs[name, 0.01]) for name in "ab"
    }


def test_namesakes_keep_their_ids_and_a_rows_marks_follow_its_name(tmp_path):
    for number in "12":
        facts = {"upstream.fingerprint": number, "upstream.saw_language_labels": number == "1"}
        make_run(tmp_path, "a", {"test": int(number), "dev": 2}, facts=facts)
    assert list(cells(tmp_path, rows="upstream")) == list(cells(tmp_path))
    made = table(tmp_path, splits="dev,test", out=tmp_path / "итог.tex")
    assert re.search(r"\| a id=\S+ § \| [\d.]+ \| [\d.]+ \|", made["markdown"])
    assert made["label"] == "tab:itog"


def test_training_sets_are_columns_or_rows(tmp_path):
    runs = {}
    for minutes in 60, 10:
        facts = {
            "data.splits.train.fingerprint": str(minutes),
            "data.splits.train.minutes": minutes,
        }
        runs[minutes] = make_run(
            tmp_path, "a", minutes / 20, facts=facts, train={"minutes": minutes}
        )
    expected = [stored(runs[10]), stored(runs[60])]
    assert list(cells(tmp_path).items()) == [
        (("a", "10 min"), expected[0]),
        (("a", "60 min"), expected[1]),
    ]
    assert cells(tmp_path, rows="train.minutes") == {
        ("10", "test"): expected[0],
        ("60", "test"): expected[1],
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [({"rows": "layer"}, "Did you mean: layers.* differ in: layers, upstream"),
     ({"rows": "train.upstream_lr"}, "No run sets"), ({"rows": "task"}, "never ranked together"),
     ({"splits": "test,tset"}, "Unknown split 'tset'"), ({"splits": "test,dev"}, "score for dev"),
     ({"metrics": "cer"}, "Unknown metric"), ({"only": {"layers": [2, 3]}}, "No row has layers=3"),
     ({"only": {"colour": "red"}}, "Unknown key"), ({"out": "t.docx"}, ".tex, .md, .csv"),
     ({"names": {"c": "C"}}, "(?s)Cannot rename 'c'.*b layers=2"), ({"names": {"a": ""}}, "empty"),
     ({"names": {"a": "b"}}, "both be named 'b'"),
     ({"label": "a}b"}, "as a label"), ({"width": "1cm"}, "no width"), ({"spread": "x"}, "seeds")],
)  # fmt: skip
def test_what_is_not_there_is_refused(swept, options, message):
    with pytest.raises(UserError, match=message):
        table(swept[0], **options)
