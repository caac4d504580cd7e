"""Publishing a site, and opening run folders that others made."""

import csv
import json
import os
import shutil
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest

from lidbench import UserError
from lidbench._utils.files import write_json
from lidbench.leaderboard.comparison.board import load_board
from lidbench.leaderboard.comparison.compare import compare
from lidbench.leaderboard.comparison.paths import file_name, key_and_value
from lidbench.leaderboard.record import layout, storage
from lidbench.leaderboard.site import output
from lidbench.leaderboard.site.build import build_site

from .synthetic import add_attribution, clip_table, make_run

PRIVATE = [
    "/home/zelda/hidden/x", "/Users/Zelda Q/hidden/x", r"C:\Users\Zelda Q\hidden\x", "/home/zelda",
    "C:/Users/zelda", "/content/My Drive/zelda/x", r"\\hidden\zelda\x", "~zelda/hidden/x",
    "../../zelda/x", "file:///home/zelda/x", "s3://zelda:hidden@bucket/x?key=hidden",
    "/home//zelda//x", "/gpfs/home2/zelda",
]  # fmt: skip


def rewrite(path, change):
    write_json(path, change(json.loads(path.read_text())))


def texts_of(site):
    return {path: path.read_text() for path in site.rglob("*") if path.is_file()}


@pytest.mark.parametrize("path", PRIVATE)
@pytest.mark.parametrize("around", ["{}", "hf:{}", "fbank+{}"])
def test_no_spelling_of_a_path_names_its_user(path, around):
    assert key_and_value(f"data={around.format(path)}") == "data=PATH"
    assert file_name(around.format(path) + "/1.wav") in ("1.wav", "x")


def test_no_field_of_a_run_brings_a_path_or_markup_into_the_site(tmp_path):
    text, path = "<img src=x>\x1b", "/home/zelda/hidden/x"
    columns = {"id": [f"{PRIVATE[n % 13]}/{n}.wav" for n in range(300)], text: [path, "b"] * 150}
    languages = ("eng", "/Xam", text)
    for name in ("fbank", text):
        clips = clip_table(languages=languages, source=[path, text] * 150, **columns)
        run_dir = make_run(tmp_path / "runs", name, splits={"test": clips}, languages=languages)
        add_attribution(run_dir, 13, 4, languages)
        rewrite(run_dir / layout.ATTRIBUTION_FILE, lambda found: found | {"target": text})
        result = storage.read_result(run_dir)
        result["upstream"] |= dict.fromkeys(("revision", "licence", "precision"), text)
        result["upstream"] |= {"source": f"hf:{path}", "pretrained_on": [text]}
        result["data"] |= {"name": "zelda", "notes": [f"See {text}"], "excluded": {text: 1}}
        result["task"] |= {"departures": [text, f"augmentation.musan={path}"], "decision": text}
        result["config"] |= {"data": "/home/zelda/manifest.csv", "mono": text, "seed": [text]}
        result["config"] |= {"head": f"{path}.py:Head", "head_options": {"table": path}}
        result["config"] |= {"upstream": f"hf:{path}", "test_sets": {"radio": path}, "out": path}
        result["system"]["settings"] |= {"head": "x.py:Head", "head_options.table": text}
        result["environment"] = {"hardware": text, "versions": {text: text}}
        (run_dir / layout.RESULT_FILE).write_text(json.dumps(result))
    site = build_site([tmp_path / "runs"], tmp_path / "site")
    assert len(site.rows) == 2
    for file, published in texts_of(tmp_path / "site").items():
        assert "zelda" not in published.lower() and "\x1b" not in published, file
        assert str(tmp_path) not in published
        assert ">/Xam<" in published or file.parent.name != "rows"
        if file.suffix in (".html", ".svg", ".tex"):
            assert "<img" not in published, file
        if file.suffix == ".svg":
            ElementTree.fromstring(published)


def test_a_received_config_puts_no_option_or_shell_line_into_the_command(tmp_path):
    added = {"--trust": 1, "Slurm": {"setup": ["touch x"]}, "Launcher": "slurm"}
    make_run(tmp_path / "runs", "a\rb", **added)
    build_site([tmp_path / "runs"], tmp_path / "site")
    (page,) = (tmp_path / "site" / "rows").iterdir()
    shown = page.read_bytes().decode().partition("<code>")[2].partition("</code>")[0]
    assert not [part for part in ("trust", "touch", "slurm", "\r") if part in shown]


def test_no_part_of_a_cell_is_a_formula_where_semicolons_separate(tmp_path):
    make_run(tmp_path / "runs", "a;=1+1;@b")
    build_site([tmp_path / "runs"], tmp_path / "site")
    with (tmp_path / "site" / "leaderboard.csv").open(newline="") as file:
        cells = [cell for row in csv.reader(file, delimiter=";") for cell in row]
    assert "'=1+1" in cells
    assert not [cell for cell in cells if cell.startswith(("=", "@"))]


def build(folder, **files):
    with output.site_folder(folder) as site:
        for name, text in files.items():
            site.write(f"rows/{name}.html", lambda text=text: text)


def test_an_edited_list_of_files_deletes_nothing_of_the_users(tmp_path):
    build(tmp_path / "site", a="ours")
    mine = [tmp_path / "site" / "notes.txt", tmp_path / "outside.txt"]
    ledger = tmp_path / "site" / output.LEDGER_FILE
    line = ledger.read_text()
    for path, name in zip(mine, ("notes.txt", "../outside.txt"), strict=True):
        path.write_text("mine")
        ledger.write_text(ledger.read_text() + line.replace("rows/a.html", name))
    build(tmp_path / "site")
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    assert not list((tmp_path / "site" / "rows").iterdir())


def test_a_page_that_the_user_edited_is_neither_replaced_nor_deleted(tmp_path):
    build(tmp_path, a="ours")
    (tmp_path / "rows" / "a.html").write_text("mine")
    with pytest.raises(UserError, match="changed since"):
        build(tmp_path, a="new")
    build(tmp_path)
    assert (tmp_path / "rows" / "a.html").read_text() == "mine"


@pytest.mark.parametrize("name", ["rows", "rows/a.html", ".lidbench-site", ".lidbench-site.lock"])
def test_nothing_is_written_through_a_link(name, tmp_path):
    mine, link = tmp_path / "mine" / "a.html", tmp_path / "site" / name
    mine.parent.mkdir()
    mine.write_text("ours")
    build(tmp_path / "site", a="ours")
    shutil.rmtree(link) if link.is_dir() else link.unlink(missing_ok=True)
    link.symlink_to(mine.parent if name == "rows" else mine)
    with pytest.raises(UserError, match="--out"):
        build(tmp_path / "site", a="new", b="new")
    assert texts_of(mine.parent) == {mine: "ours"}


def with_dev(folder, name="fbank"):
    return make_run(folder, name, splits={"dev": clip_table(split="dev"), "test": clip_table()})


def test_a_split_name_leads_nowhere_outside_the_folder(tmp_path):
    run_dir, name = with_dev(tmp_path / "runs"), "../../../marker"
    shutil.copy(layout.scores_path(run_dir, "test"), tmp_path / "marker.parquet")
    result, before = storage.read_result(run_dir), (tmp_path / "marker.parquet").read_bytes()
    for splits in (result["metrics"], result["data"]["splits"]):
        splits[name] = splits.pop("test")
    write_json(run_dir / layout.RESULT_FILE, result)
    for opened in (
        storage.read_result,
        lambda run: compare(run, run),
        lambda run: load_board([run]),
    ):
        with pytest.raises(UserError, match="is damaged"):
            opened(run_dir)
    assert (tmp_path / "marker.parquet").read_bytes() == before


def test_a_fusion_copies_no_linked_file_and_a_pipe_is_not_waited_for(tmp_path):
    from lidbench.bench import fuse

    run_dir, private = with_dev(tmp_path / "runs"), tmp_path / "private.txt"
    private.write_text("made-up secret")
    for name in (layout.WEIGHTS_FILE, layout.CONFIG_FILE, "summaries/extra.json"):
        (run_dir / name).symlink_to(private)
    for path in (layout.summary_paths(run_dir, "test")[0], run_dir / layout.ATTRIBUTION_FILE):
        path.unlink(missing_ok=True)
        os.mkfifo(path)
    assert not load_board([run_dir]).skipped
    fuse(run_dir, out="fused")
    copies = [path for path in (tmp_path / "fused").rglob("*") if path.is_file()]
    assert copies and not [path for path in copies if b"made-up secret" in path.read_bytes()]


def transcribing(run_dir, reference, metrics):
    """As a CTC run stores it: texts in the scores, and in the split's fingerprint."""
    result, table = storage.read_result(run_dir), storage.read_scores(run_dir, "test")
    result["task"] |= {"decision": "ctc", "metrics": metrics}
    result["data"]["splits"]["test"]["fingerprint"] = reference
    errors = pl.Series(np.linspace(0, 1, len(table)))
    table = table.drop("^logp_.*$").with_columns(reference=pl.lit(reference), cer=errors)
    table = table if "accuracy" in metrics else table.drop("predicted")
    storage.write_run(run_dir, result, {"test": table})
    return run_dir


def test_a_run_that_also_transcribes_is_paired_on_what_both_hold(tmp_path):
    lid, joint = make_run(tmp_path, "a"), make_run(tmp_path, "b", 1.0)
    expected = compare(joint, lid)["test"]
    transcribing(joint, "A", {"cer": "lower", "accuracy": "higher"})
    assert compare(joint, lid)["test"] == expected
    assert compare(lid, joint)["test"]["difference"] == -expected["difference"] > 0
    same, other = (transcribing(make_run(tmp_path, t), t, {"cer": "lower"}) for t in "AB")
    assert compare(same, joint)["test"]["metric"] == "cer"
    for unpaired in (other, lid):
        with pytest.raises(UserError, match="cannot be paired"):
            compare(same, unpaired)


@pytest.mark.parametrize(
    "text",
    ["हिन्दी/उर्दू/मराठी", "ลาวใต้/ไทย/เขมร", "cafe\u0301/bar/street", "50%/25%/25%", "C++/CUDA/Metal",
     "/a/", "/θ/-fronting", "/r/-/l/ merger", "/ai/ or /au/", "/ none / other", "/Xam", "hf:org/a"],
)  # fmt: skip
def test_text_with_slashes_is_kept(text):
    assert file_name(text) == text
