"""Reports on results whose figures are known."""

import csv
import io
import json
import re
import sys
from contextlib import redirect_stdout
from dataclasses import asdict

import pytest
from PIL import Image

import trta_bench
from trta_bench import cli, results
from trta_bench.report import plots, summary
from trta_bench.settings import Settings
from trta_bench.sweep import preset, runs

PRESET = """
[settings]
delay = 2
[rows]
Source = { method = "source" }
Tent = { method = "tent", paper = 50, paper_domains = [40, 60], inferred = true, delay = 2 }
"""


def result(settings, fog, snow):
    grid = [[0] * 10 for _ in range(10)]
    grid[8][1] = 4
    count, correct = [0, 0, 0, 4, 6] + [0] * 5, [0, 0, 0, 3, 2] + [0] * 5
    domains = [
        {
            "name": name, "accuracy": accuracy, "images": 8, "updates": 3, "adapted": True,
            "curve": {"images": [4, 8], "accuracy": [0, accuracy], "pmi": [0.5, 1]},
            "timeline": {"predictions": [[0, 2], [1, 3]], "updates": [[2, 4]]},
            "entropy_grid": {"count": count, "correct": correct},
            "agreement_grid": {"count": grid, "correct": grid},
        }
        for name, accuracy in {"fog": fog, "snow": snow}.items()
    ]  # fmt: skip
    return {
        "format": 1, "complete": True, "settings": asdict(settings), "images": 16, "updates": 6,
        "accuracy": None if fog is None else (fog + snow) / 2, "seconds": 2, "latency_ms": {},
        "domains": domains,
    }  # fmt: skip


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def fill(out):
    """Saves results: 30 and 60 unadapted, else 50 and 54 less the delay, plus 2 a seed."""

    def save(text=PRESET, **given):
        (out.parent / "mine.toml").write_text(text, encoding="utf-8")
        for run in runs.expand(preset.load(str(out.parent / "mine.toml")), given, seeds=[0, 1]):
            shift = 2 * run.settings.seed - (run.settings.delay or 0)
            scores = (30, 60) if run.settings.method == "source" else (50 + shift, 54 + shift)
            results.write(out / run.file, result(run.settings, *scores) | {"sweep": run.entry})

    return save


@pytest.fixture
def report(out, capsys):
    """Runs `trta report`, and returns what it wrote to standard error."""

    def command(flags=("--no-plots",), status=0):
        with pytest.raises(SystemExit) as stop:
            cli.main(["report", str(out), *flags])
        assert stop.value.code == status
        return capsys.readouterr().err

    return command


def text(out, name="mine.md"):
    return (out / "report" / name).read_text(encoding="utf-8")


def markdown(out, name="mine.md"):
    """The first table, as a Markdown reader shows it: cells by row and header."""
    lines = [
        [re.sub(r"\\(.)", r"\1", cell.strip()) for cell in re.findall(r"((?:\\.|[^|\\])+)\|", line)]
        for line in text(out, name).split("\n\n")[2].splitlines()
    ]
    return {line[0]: dict(zip(lines[0], line, strict=True)) for line in lines[2:]}


def spreadsheet(out):
    return list(csv.DictReader(text(out, "mine.csv").splitlines()))


def figures(out):
    (cells,) = summary.collect(out.glob("*.json"), pytest.fail).values()
    return dict(plots.choose(cells))


def test_mean_spread_difference_and_marks(fill, report, out):
    fill()
    assert report() == ""
    table = markdown(out)
    assert list(table["Tent"].values()) == [
        "Tent", "49.00 ± 1.41", "53.00 ± 1.41†", "51.00 ± 1.41", "50.00", "+1.00", "2‡", "3",
        "125.00", "2",
    ]  # fmt: skip
    assert (table["(paper)"]["snow"], table["(difference)"]["snow"]) == ("60.00", "−7.00")
    assert "Tent,,snow,accuracy,2,53.0000,1.4142,60.0000,-7.0000,1,2,3" in text(out, "mine.csv")
    assert r"Tent & 49.00 $\pm$ 1.41 & 53.00 $\pm$ 1.41\dag{} &" in text(out, "mine.tex")


def test_error_turns_the_figures_round_but_not_the_mark(fill, report, out):
    fill()
    fill("metric = 'error'" + PRESET, lr=1.0)
    report()
    tent = markdown(out, "mine-error.md")["Tent"]
    assert (tent["fog"], tent["snow"]) == ("51.00 ± 1.41", "47.00 ± 1.41†")
    assert markdown(out, "mine-accuracy.md")["Tent"]["fog"] == "49.00 ± 1.41"


def test_other_settings_get_their_own_row_and_no_published_figure(fill, report, out):
    fill()
    fill(delay=20)
    report()
    table = markdown(out)
    own, other = table["Tent (delay=2)"], table["Tent (delay=20)"]
    assert (own["Mean"], own["Paper"]) == ("51.00 ± 1.41", "50.00")
    assert (other["Mean"], other["Paper"], other["Delay"]) == ("33.00 ± 1.41†", "", "20")
    assert "no published figure: delay=20." in text(out)


@pytest.mark.parametrize("images", [16, 17])
def test_only_a_whole_data_set_gets_the_published_figure(fill, report, out, images):
    fill(PRESET.replace("[rows]", f"full_images = {images}\n[rows]"))
    report()
    assert ("Paper" in markdown(out)["Tent"]) == ("not whole" not in text(out)) == (images == 16)


@pytest.mark.parametrize("other", ["base = 'vit_base'", "severity = 1", "no_normalize = true"])
def test_the_mark_needs_the_same_model_and_stream(fill, report, out, other):
    fill(PRESET.replace('"source"', f'"source", {other}'))
    report()
    assert "†" not in text(out) and "No unadapted run to compare with: Tent." in text(out)


def test_names_stay_intact(fill, report, out):
    name = r"a_b & c|d 5% #1 $x^{2}$ ~\, --y"
    fill(f"[rows.'{name}']\n[rows.'=1+1']\n[rows.'[z]']\n[columns.'x|y_']\n[columns.z]\nlr = 1")
    report()
    assert list(markdown(out)) == [name, "=1+1", "[z]"]
    assert list(markdown(out)[name]) == ["Method", "x|y_", "z"]
    assert r"a\_b \& c\|d" in text(out)
    assert {row["row"] for row in spreadsheet(out)} == {name, "'=1+1", "[z]"}
    latex = text(out, "mine.tex")
    assert r"Method & x\textbar{}y\_ & z \\" in latex and "\n{[}z{]} & " in latex
    assert (
        r"a\_b \& c\textbar{}d 5\% \#1 \$x\textasciicircum{}\{2\}\$"
        r" \textasciitilde{}\textbackslash{}, -{}-y & "
    ) in latex


def test_unusable_files_are_named_and_the_rest_reports(fill, report, out):
    fill()
    (path,) = out.glob("tent-seed-0-*")
    good = json.loads(path.read_text())
    bad = {
        "cut.json": path.read_text()[:99],
        "empty.json": "",
        "list.json": "[1]",
        "notes.txt": "hello",
        "future.json": json.dumps(good | {"format": 2}),
        "unfinished.json": json.dumps(good | {"complete": False}),
        "word.json": json.dumps(good | {"accuracy": "high"}),
        "nan.json": json.dumps(good | {"accuracy": float("nan")}),
        "domains.json": json.dumps(good | {"domains": [{"name": "fog"}]}),
        "entry.json": json.dumps(good | {"sweep": 3}),
        "copy.json": json.dumps(good),
    }
    for name, content in bad.items():
        (out / name).write_text(content)
    complaints = report()
    assert [name for name in bad if name not in complaints] == []
    assert markdown(out)["Tent"]["Mean"] == "51.00 ± 1.41"


def test_output_that_is_only_ascii(fill, report, out):
    fill()
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as stdout:
        report()
    assert b"49.00 ? 1.41" in stdout.buffer.getvalue() and "49.00 ± 1.41" in text(out)


def test_nothing_to_report_is_an_error(report):
    assert "holds no finished result" in report(status=1)


def test_single_runs_are_grouped_by_their_settings(report, out):
    for number, (given, score) in enumerate(
        [
            ({"method": "source"}, 40),
            ({"method": "tent", "delay": 1}, 50),
            ({"method": "tent", "delay": 1, "seed": 1, "device": "cpu"}, 52),
            ({"method": "tent", "delay": 9}, 30),
            ({"method": "tent", "delay": 9, "severity": 1}, 20),
        ]
    ):
        results.write(out / f"{number}.json", result(Settings(**given), score, score))
    report()
    table = markdown(out, "runs.md")
    assert {name: (row["severity=5"], row["severity=1"]) for name, row in table.items()} == {
        "source": ("40.00", ""),
        "tent (delay=1)": ("51.00 ± 1.41", ""),
        "tent (delay=9)": ("30.00†", "20.00"),
    }


def test_unlabelled_run_gets_its_pmi_plot(report, out):
    results.write(out / "video.json", result(Settings(), None, None))
    assert report([]) == ""
    assert "Mean" not in markdown(out, "runs.md")["augr"]
    assert [axes.get_ylabel() for axes in figures(out)["stream"]().axes] == ["PMI so far (nats)"]


def test_plots_show_the_results(fill, out):
    fill(PRESET + "[grid]\ndelay = [1, 10]")
    drawn = {name: draw().axes[0] for name, draw in figures(out).items() if "=10" not in name}
    assert drawn["delay"].lines[0].get_ydata().tolist() == [52, 43]
    assert drawn["gain"].images[0].get_array().tolist() == [[7, -2]]
    x, y = drawn["delay=1 stream"].lines[1].get_data()
    assert (x[3:5], y[1], y[4]) == (pytest.approx([12, 16]), 50, 54)
    assert drawn["delay=1 cost"].lines[1].get_xydata().tolist() == [[125, 52]]
    assert [bars[1].get_width() for bars in drawn["delay=1 entropy"].containers] == [30, 10, 20, 40]
    assert drawn["delay=1 agreement"].collections[0].get_offsets().tolist() == [[0.15, 0.85]]
    served = drawn["delay=1 timeline"].collections[0].get_paths()
    assert [bar.get_extents().intervalx.tolist() for bar in served] == [[0, 2], [2, 3]]


def test_a_damaged_curve_costs_only_its_plot(fill, report, out):
    fill(r"[rows.'_a $\nothing$']")
    path = next(out.glob("*.json"))
    path.write_text(path.read_text().replace('"pmi"', '"other"'))
    assert "mine-stream.png" in report([])
    assert sorted(path.name for path in out.glob("report/*.png")) == [
        "mine-agreement.png", "mine-entropy.png", "mine-timeline.png",
    ]  # fmt: skip
    with Image.open(out / "report/mine-entropy.png") as image:
        assert len(set(image.convert("L").tobytes())) > 50


def test_tables_do_not_need_matplotlib(fill, report, out, monkeypatch):
    fill()
    monkeypatch.delattr(trta_bench.report, "plots")
    monkeypatch.delitem(sys.modules, "trta_bench.report.plots")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert 'pip install ".[plots]"' in report([], status=1)
    assert "Tent" in markdown(out)
