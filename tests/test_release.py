"""What the released docs show keeps working, and the results that the releases saved open."""

import csv
import inspect
import io
import json
import shutil
import tarfile
from pathlib import Path
from pkgutil import resolve_name

import pytest

from trta_bench import cli, results
from trta_bench.sweep import preset

FOLDER = Path(__file__).with_name("release")
SHOWN = {  # each name, with the arguments that the docs give it: in order, then by keyword
    "tent:Tent": "model optimizer",
    "tent:configure_model": "model all_batchnorm=",
    "tent:collect_params": "model",
    "tent:check_model": "model",
    "eta:ETA": "model optimizer e_margin= d_margin=",
    "eta:EATA": "model optimizer fishers fisher_alpha=",
    "eta:fishers": "model batches",
    "eta:configure_model": "model",
    "eta:collect_params": "model",
    "sar:SAR": "model optimizer margin_e0= reset_constant_em=",
    "sar:SAM": "params base_optimizer rho=",
    "come:COME": "model optimizer",
    "cema:CEMA": "model optimizer reference reference_optimizer alpha= beta= gamma= upload_size=",
    "augr:AUGR": "model optimizer reference reference_optimizer lambda_a= lambda_u=",
    "augr:KD": "host reference",
    "augr:Plugin": "host reference lambda_a= lambda_u= top_k= uniform= refresh=",
    "augr:configure_model": "model",
    "lpr_fim:LPR": "model optimizer mu= lambda_anchor= lambda_aug= variant= alignment= merge=",
    "lens:Lens": "model filter_rate= spread= step= memory= leak=",
    "lens:Filter": "",
    "trta_guard:Guard": "method margin=",
    "trta_runner:TRTA": "method delay= priority= adapt_batch= history=",
    "trta_runner:TRTA.paused": "self",
    "trta_runner:TRTA.reset": "self",
    "trta_runner:TRTA.close": "self",
    "trta_bench.data:load": "name root corruptions= severity=",
    "trta_bench.data:plan": "dataset protocol seed=",
    "trta_bench.data:stream": "dataset segments batch_size= workers=",
    "trta_bench.data:ArrayDomain": "name images labels",
    "trta_bench.streams:build": "load protocol",
    "trta_bench.paired:gain": "pairs",
    "trta_bench.paired:unpack": "domain",
    "trta_bench.run.score:score": "method batches schedule",
    "trta_bench.run.score:Part": "name batches reset=",
    "trta_bench.run.score:Schedule": "delay= fps=",
    "trta_bench.run.evaluate:run": "settings",
    "trta_bench.settings:Settings": "method=",
}
SETTINGS = """--method --set --base --base-weights --ref --ref-weights --ref-mode --no-normalize
    --dataset --data-root --corruption --severity --order --subset --limit --classes --source-images
    --protocol --delay --fps --batch-size --adapt-batch --lr --ref-lr --seed --device --precision
    --workers --image-size --dirichlet --scene-length --guard --compare --adapt-first --timed"""
FLAGS = {
    "run": f"{SETTINGS} --out --predictions --save-model",
    "sweep": f"{SETTINGS} --out --list --dry-run --rows --columns --seeds --slurm",
    "report": "--out --no-plots --plots --formats --window",
    "speed": "--method --base --batch-size --guard --rounds --priority --serving-only",
}
PRESETS = """camera camera-fog camera-long claim fast-paths lens lens-long lens-time lens-tuning
    photos photos-tuning pick pick-tuning lpr-table1 lpr-table2 lpr-table3 lpr-figure2"""


def trta(*words):
    with pytest.raises(SystemExit) as stop:
        cli.main(list(map(str, words)))
    return stop.value.code


@pytest.mark.parametrize("name", SHOWN)
def test_a_released_name_takes_its_arguments(name):
    words = SHOWN[name].split()
    keywords = {word.removesuffix("="): None for word in words if word.endswith("=")}
    inspect.signature(resolve_name(name)).bind(*words[: len(words) - len(keywords)], **keywords)


@pytest.mark.parametrize("command", FLAGS)
def test_a_released_command_takes_its_flags(command, capsys):
    assert trta(command, "--help") == 0
    assert set(FLAGS[command].split()) <= set(capsys.readouterr().out.split())


def test_the_released_presets_are_there():
    papers = [f"trta-table{n}" for n in range(1, 17)] + [f"trta-figure{n}" for n in range(2, 11)]
    assert {*PRESETS.split(), *papers} <= set(preset.names())


def test_a_released_result_opens_whole_and_reports(tmp_path):
    saved = json.loads((FOLDER / "result.json").read_text())
    assert results.read(FOLDER / "result.json") == saved
    shutil.copy(FOLDER / "result.json", tmp_path)
    assert trta("report", tmp_path, "--no-plots") == 0
    rows = csv.DictReader(io.StringIO((tmp_path / "report/runs.csv").read_text("utf-8-sig")))
    assert {(row["row"], row["domain"]) for row in rows} >= {("tent", "fog"), ("tent", "snow")}


def test_a_released_sweep_is_still_finished(tmp_path, capsys):
    out = shutil.copytree(FOLDER / "sweep", tmp_path / "sweep")
    mine = shutil.copy(FOLDER / "mine.toml", tmp_path)
    with tarfile.open(FOLDER / "checkpoints.tar.xz") as archive:
        (tmp_path / "weights.pt").write_bytes(archive.extractfile("weights.pt").read())
    before = {path.name: json.loads(path.read_text()) for path in out.iterdir()}
    assert trta("sweep", mine, "--data-root", "/srv/example/data", "--out", out) == 0
    assert "6 runs, 6 done" in capsys.readouterr().out
    after = {path.name: json.loads(path.read_text()) for path in out.iterdir()}
    assert after.keys() == before.keys()
    assert all(after[name] | {"sweep": 0} == before[name] | {"sweep": 0} for name in before)

    assert trta("report", out, "--no-plots") == 0
    printed = capsys.readouterr()
    assert not printed.err and all(f"| {row} " in printed.out for row in ("Source", "Tent", "AUGR"))
