"""The guard on a network that has learned something: harm, gain and recovery, then operation."""

import io
import json
import logging
import random

import pytest
import torch
from baseline_builders import BASELINES
from builders import METHODS, host, leaves, same
from golden import fixture
from scenes import accuracy, film, fog, network, photos, play
from torch import nn

import tent
import trta_guard
from trta_guard import Guard
from trta_runner import TRTA


def adapting(lr=0.01):
    return host("tent", network(), lr)


def in_fog(count=160):
    guard = Guard(adapting())
    play(guard, fog(photos(count, 1)[0]))
    assert guard.status["serving"] == "adapted"
    return guard


def in_class_runs():
    x, labels = photos(384, 2)
    return x[labels.argsort()], labels.sort().values


CLEAN = {
    "one class": lambda: photos(256, 2, label=3),
    "class runs": in_class_runs,
    "video": lambda: film(*photos(80, 2), 16),
    "frozen": lambda: film(*photos(1, 2), 256),
}


@pytest.mark.parametrize("stream", CLEAN)
def test_clean_streams_that_ruin_the_method_cost_nothing(stream):
    x, labels = CLEAN[stream]()
    source = accuracy(play(network(), x), labels)
    assert accuracy(play(adapting(), x), labels) < source - 20
    assert accuracy(play(Guard(adapting()), x), labels) >= source - 1


@pytest.mark.parametrize("frames", [1, 16])
def test_fog_is_won_back_on_photos_and_on_video(frames):
    x, labels = film(*photos(240, 3), frames)
    assert accuracy(play(network(), fog(x)), labels) < 50
    logits = play(Guard(adapting()), fog(x))
    assert accuracy(logits[64 * frames :], labels[64 * frames :]) > 90


def test_the_source_returns_soon_after_the_fog_lifts(caplog):
    with caplog.at_level(logging.INFO, "trta_guard"):
        guard, (x, labels) = in_fog(), photos(96, 4)
        assert accuracy(play(guard.model, x), labels) < accuracy(play(network(), x), labels) - 5
        assert torch.equal(play(guard, x)[32:], play(network(), x)[32:])
    assert [record.args[0] for record in caplog.records] == ["adapted", "source"]
    assert json.loads(json.dumps(guard.status, allow_nan=False)) == guard.status
    assert (guard.status["serving"], guard.status["fallbacks"]) == ("source", 1)


@pytest.mark.parametrize("lr", [100, 1e30])
def test_a_wild_learning_rate_costs_nothing(lr):
    x, labels = photos(384, 5)
    source, guard = accuracy(play(network(), x), labels), Guard(adapting(lr))
    assert accuracy(play(adapting(lr), x), labels) < source - 20
    assert accuracy(play(guard, x), labels) >= source - 2
    json.dumps(guard.status, allow_nan=False)


@pytest.mark.parametrize("seed", range(3))
def test_blank_broken_and_repeated_frames_change_nothing(seed):
    rng, x = random.Random(seed), fog(photos(120, seed)[0])
    calm, troubled = Guard(adapting()), Guard(adapting())
    for number, frame in enumerate(x.split(1)):
        if number == 0 or rng.random() < 0.1:
            spot = frame.clone()
            spot[0, 1, 2, 3] = rng.choice([torch.nan, torch.inf])
            tinted = torch.tensor([-2.1, -2.0, -1.8]).view(1, 3, 1, 1).expand_as(frame)
            burst = [frame * 0, frame * 0 + 1, frame * torch.nan, spot, tinted, frame[:0]]
            for glitch in [*burst, x[number - 1 : number]] * 3:
                troubled(glitch)
        assert torch.equal(troubled(frame), calm(frame))
    assert calm.status == troubled.status and calm.status["serving"] == "adapted"


@pytest.mark.parametrize("stop", [16, 112, 208])
def test_a_restart_goes_on_exactly(stop):
    x = torch.cat([fog(photos(208, 6)[0]), photos(96, 7)[0]])
    first, second, file = Guard(adapting()), Guard(adapting()), io.BytesIO()
    play(first, x[:stop])
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(play(second, x[stop:]), play(first, x[stop:]))
    assert same(first.state_dict(), second.state_dict())


def test_a_newer_checkpoint_is_refused():
    state = (guard := Guard(adapting())).state_dict()
    state["_extra_state"]["format"] += 1
    with pytest.raises(ValueError, match="format 2; expected 1"):
        guard.load_state_dict(state)


def test_reset_makes_it_new():
    guard = in_fog()
    guard.reset()
    assert same(guard.state_dict(), Guard(adapting()).state_dict())


def test_memory_stops_growing():
    guard, sizes = Guard(adapting()), []
    for seed in range(3):
        play(guard, photos(400, seed)[0], 100)
        held = [t for t in leaves(guard.get_extra_state()) if t.ndim == 3]
        sizes.append(sum(frame.untyped_storage().nbytes() for frame in held))
    assert sizes == [2 * trta_guard.HELD * 3 * 16 * 16 * 4] * 3


def test_the_served_model_is_plain_and_exports():
    guard, x = in_fog(), fog(photos(4, 8)[0])
    served = guard(x)
    torch.testing.assert_close(play(guard.model, x, 1), served)
    (fresh := network()).load_state_dict(guard.model.state_dict())
    assert torch.equal(fresh(x), served)
    torch.testing.assert_close(torch.export.export(guard.model, (x,)).module()(x), served)


def test_onnx_gives_the_served_logits(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    guard, x = in_fog(), fog(photos(4, 8)[0])
    torch.onnx.export(guard.model, (x,), tmp_path / "model.onnx", input_names=["x"])
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), guard(x), atol=1e-4, rtol=1e-4)


def test_the_runner_serves_what_the_guard_would():
    x, guard, alone = fog(photos(96, 9)[0]), Guard(adapting()), Guard(adapting())
    with TRTA(guard, delay=1) as runner, torch.inference_mode():
        assert torch.equal(play(runner, x, 1), play(alone, x, 1))
    assert guard.status["serving"] == "adapted"


def test_frames_of_two_sizes_are_learned_from():
    guard, (x, labels) = Guard(adapting()), photos(160, 10)
    for number, frame in enumerate(fog(x).split(1)):
        guard(nn.functional.interpolate(frame, 32) if number % 2 else frame)
    assert accuracy(play(guard.model, fog(x)), labels) > 90


@pytest.mark.parametrize("name", [*METHODS, *BASELINES])
def test_every_method_that_the_runner_serves_can_be_guarded(name):
    method = (METHODS | BASELINES)[name]()
    if getattr(method, "inline_only", None):
        with pytest.raises(ValueError, match="cannot be guarded"):
            Guard(method)
        return
    guard, shape = Guard(method, margin=-torch.inf), fixture.batches(1, 1)[0].shape[1:]
    x = torch.rand(48, *shape, generator=torch.Generator().manual_seed(0))
    before = guard(x)
    after = guard(x)
    assert guard.status["serving"] == "adapted" and guard.status["updates"] == 1
    assert not torch.equal(before, after)
    if name != "roid":  # which corrects its logits by the batch's mean prediction
        torch.testing.assert_close(guard.model(x[:1]), after[:1], atol=1e-4, rtol=1e-4)
    guard.reset()
    assert torch.equal(guard.model(x), before)


@pytest.mark.parametrize("classes", [1, 2, 1000])
def test_sharper_logits_are_no_advantage(classes):
    logits = torch.randn(64, classes, generator=torch.Generator().manual_seed(classes))
    assert trta_guard.advantage(5 * logits, logits) == pytest.approx(0, abs=1e-4)


def test_among_many_classes_varied_answers_beat_one_sure_answer():
    noise = torch.randn(2, 64, 1000, generator=torch.Generator().manual_seed(0))
    collapsed = noise[0] + 7 * torch.eye(1000)[0]  # as a source is under heavy noise
    assert trta_guard.advantage(noise[1] + 5.5 * torch.eye(1000)[:64], collapsed) > 0.09
    assert trta_guard.advantage(noise[1], collapsed) < 0.09  # guessing is not enough


def test_bad_input_is_named():
    with pytest.raises(ValueError, match=r"\(B, C, H, W\), not shape \(3, 16, 16\)"):
        Guard(adapting()).adapt_only(torch.rand(3, 16, 16))
    model = network()
    model[1].running_mean = model[1].running_var = None  # as the official Tent leaves it
    model[1].track_running_stats = False
    with pytest.raises(ValueError, match="layer '1' has no source statistics"):
        Guard(host("tent", tent.configure_model(model)))
