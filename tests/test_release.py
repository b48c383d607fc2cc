"""Programs and files of release 0.1.0 keep working. Additions are allowed, removals are not."""

import csv
import io
import json
import shutil
import tarfile
from dataclasses import asdict
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
import torch
from release import interface, methods

from trta_bench import cli

FOLDER = Path(__file__).with_name("release")
PROMISED = json.loads((FOLDER / "interface.json").read_text())


@pytest.fixture(scope="module")
def files():
    with tarfile.open(FOLDER / "checkpoints.tar.xz") as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def trta(*words):
    with pytest.raises(SystemExit) as stop:
        cli.main(list(map(str, words)))
    return stop.value.code


def broken_calls(old, new):
    """Why a call that suited the `old` arguments might fail with the `new`, or do otherwise."""
    old, new = ([line.split(" ", 2) for line in lines] for lines in (old, new))
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR"):
            if kind not in [kind for _, kind, _ in new]:
                yield f"*{name} is gone"
        elif name not in now:
            yield f"{name} is gone"
        elif kind != "KEYWORD_ONLY" and now[name][:2] != (place, kind):
            yield f"{name} has moved"
        elif default not in ("required", "...", now[name][2]):
            yield f"{name} has another default"
        elif now[name][2] == "required" != default:
            yield f"{name} is now required"
    for name, kind, default in new:
        if default == "required" and not kind.startswith("VAR") and name not in [o[0] for o in old]:
            yield f"{name} is new and required"


def test_a_broken_call_is_noticed():
    def check(new):
        old = interface.arguments(lambda a, b=1, *, c=2: None)
        return list(broken_calls(old, interface.arguments(new)))

    assert check(lambda a=0, b=1, d=3, *, e=4, c=2: None) == []
    assert check(lambda a, b=1: None) == ["c is gone"]
    assert check(lambda a, d=3, b=1, c=2: None) == ["b has moved"]
    assert check(lambda a, b=5, *, c=2, d: None) == [
        "b has another default",
        "d is new and required",
    ]


@pytest.mark.parametrize("path", PROMISED["modules"])
def test_released_names_take_their_arguments(path):
    module = import_module(path)
    for name, arguments in PROMISED["modules"][path].items():
        if name.startswith("TRTA.") and arguments is None:  # a property, or a plain attribute
            with module.TRTA(methods.METHODS["tent"]()) as runner:
                assert hasattr(runner, name.removeprefix("TRTA.")), name
            continue
        value = reduce(getattr, name.split("."), module)
        if arguments is not None:
            assert not list(broken_calls(arguments, interface.arguments(value))), name
        if "." not in path:
            assert name.partition(".")[0] in module.__all__


def test_released_flags_keep_their_choices_and_defaults():
    now = interface.flags()
    for command, flags in PROMISED["flags"].items():
        for name, old in flags.items():
            new = now[command][name]
            assert new["nargs"] == old["nargs"], name
            assert not new["choices"] or set(old["choices"] or [None]) <= set(new["choices"]), name
    defaults = asdict(import_module("trta_bench.settings").Settings())
    assert {key: defaults[key] for key in PROMISED["defaults"]} == PROMISED["defaults"]
    assert set(PROMISED["methods"]) <= set(import_module("trta_bench.methods").METHODS)
    assert set(PROMISED["presets"]) <= set(import_module("trta_bench.preset").names())


@pytest.mark.parametrize("name", methods.METHODS)
def test_a_released_checkpoint_continues_to_the_same_logits(name, files):
    def load(file):
        return torch.load(io.BytesIO(files[file]), weights_only=True)

    method = methods.METHODS[name]()
    method.load_state_dict(load(f"{name}.pt"))
    found, expected = methods.continued(method), load("logits.pt")[name]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


def test_a_released_result_opens_whole_and_reports(tmp_path):
    saved = json.loads((FOLDER / "result.json").read_text())
    assert import_module("trta_bench.results").read(FOLDER / "result.json") == saved
    shutil.copy(FOLDER / "result.json", tmp_path)
    assert trta("report", tmp_path, "--no-plots") == 0
    rows = csv.DictReader(io.StringIO((tmp_path / "report/runs.csv").read_text("utf-8-sig")))
    assert {(row["row"], row["domain"]) for row in rows} >= {("tent", "fog"), ("tent", "snow")}


def test_a_released_sweep_is_still_finished(files, tmp_path, capsys):
    out = shutil.copytree(FOLDER / "sweep", tmp_path / "sweep")
    mine = shutil.copy(FOLDER / "mine.toml", tmp_path)
    (tmp_path / "weights.pt").write_bytes(files["weights.pt"])
    before = {path.name: json.loads(path.read_text()) for path in out.iterdir()}
    assert trta("sweep", mine, "--data-root", "/srv/example/data", "--out", out) == 0
    assert "6 runs, 6 done" in capsys.readouterr().out
    after = {path.name: json.loads(path.read_text()) for path in out.iterdir()}
    assert after.keys() == before.keys()
    assert all(after[name] | {"sweep": 0} == before[name] | {"sweep": 0} for name in before)

    assert trta("report", out, "--no-plots") == 0
    printed = capsys.readouterr()
    assert not printed.err and all(f"| {row} " in printed.out for row in ("Source", "Tent", "AUGR"))
