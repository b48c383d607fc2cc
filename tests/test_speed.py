"""`trta speed` reports on every contender. No test depends on how fast anything is."""

import json
import sys

import numpy as np
import pytest

from trta_bench import cli
from trta_bench.speed import timing


@pytest.mark.parametrize("guard", [""])
def test_speed_compares_every_contender(tmp_path, capsys, monkeypatch, guard):
    def start(stack, settings, build, adapts=True):  # in this process: eight more would be slow
        timing.set_up(settings, build, adapts)
        contender = timing.contender
        return lambda work, *arguments: work(contender, *arguments)

    monkeypatch.setattr(timing, "start", start)
    flags = "speed --method tent --base test_resnet --batch-size 2 --rounds 1 --seconds 0.1"
    flags += f" --image-size 32 {guard}"
    with pytest.raises(SystemExit, match="0"):
        cli.main([*flags.split(), "--default-allocator", "--out", str(tmp_path / "speed.json")])
    serving = json.loads((tmp_path / "speed.json").read_text())["serving"]
    printed = capsys.readouterr().out
    assert len(serving) == 4 and all(name in printed for name in serving)
    assert [row["updates_per_second"] > 0 for row in serving.values()] == [False, True, True, True]


def test_a_contender_works_in_a_process_of_its_own():
    ballast = np.ones(2**31, np.uint8)  # this process's memory must not count as the contender's
    models = {"base": "test_resnet", "ref": "test_vit", "image_size": 32}
    settings = timing.Settings(**models, batch_size=2, device="cpu")
    del ballast
    with timing.ExitStack() as stack:
        ask = timing.start(stack, settings, timing.Build(True, True, "fp32"))
        trial, peak = ask(timing.trial, timing.RUNNER, 0.05, 0.1), ask(timing.peak_mb)
    assert trial.updates >= 1 and len(trial.latencies) == len(trial.own) >= 2
    assert sys.platform != "linux" or 50 < peak < 2048
