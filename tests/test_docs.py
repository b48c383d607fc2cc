"""The docs' code runs, and shows what they say it shows."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest
import timm

from trta_bench import cli, methods
from trta_bench.settings import Settings, given_flags

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code(page, language="python"):
    text = (ROOT / page).read_text(encoding="utf-8")
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M))


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Runs a page's Python in an empty folder, with random weights in place of downloads."""
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False: create(name))
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")

    def run(page):
        names = {}
        exec(code(page), names)
        return names

    return run


def test_readme(execute):
    assert execute("README.md")["runner"].updates >= 1


def test_methods_page(execute):
    assert execute("docs/methods.md")["plugged"].updates == 1


def test_the_camera_loop_needs_only_two_pasted_files(tmp_path):
    for name in ("tent.py", "trta_runner.py"):
        shutil.copy(ROOT / name, tmp_path)
    checks = """
assert runner.updates >= 1 and os.path.dirname(tent.__file__) == os.getcwd()
assert torch.equal(plain.bn1.bias, method.model.network.bn1.bias) and plain.bn1.bias.any()
assert resumed.model.network.bn1.bias.any() and plain.bn1.running_mean.any()
"""
    script = code("docs/deploy.md").replace("pretrained=True", "zero_init_last=False") + checks
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_tutorial(execute, tmp_path):
    names = execute("docs/tutorial.md")
    source, statistics, tent = (curve.mean() for curve in names["curves"].values())
    assert statistics > (source + 100) / 2 and tent > statistics + 10
    top_three = {
        name: classes[-50:].flatten().bincount(minlength=10).topk(3).values.sum() / (50 * 64)
        for name, classes in names["answers"].items()
    }
    assert top_three["Tent"] > 0.9 and top_three["ETA"] < 0.5
    dense, medium, sparse = (curve.mean() for curve in names["sparse"].values())
    assert dense > medium > sparse and sparse < statistics + 3
    plain, distilled, weighted, uniform = (curve.mean() for curve in names["guided"].values())
    assert plain < distilled < weighted - 5 and abs(weighted - uniform) < 2
    pictures = re.findall(r"images/(\w+\.png)", (ROOT / "docs/tutorial.md").read_text("utf-8"))
    assert {path.name for path in tmp_path.iterdir()} == set(pictures)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
    for line in code(page, "(?:sh|bash)").replace("\\\n", " ").splitlines():
        if line.startswith("trta "):
            args = cli.parser().parse_args(shlex.split(line, comments=True)[1:])
            if args.command == "run":
                methods.check(Settings.from_dict(given_flags(args)))
