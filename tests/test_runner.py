"""The runner's promises. Order is forced with events, never with timing."""

import math
import random
import shutil
import subprocess
import sys
import threading
import time
import traceback
from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch
from builders import host, same, small_cema
from golden import fixture
from torch import nn
from torch.testing import assert_close

import tent
import trta_runner
from trta_runner import TRTA

BATCHES = fixture.batches(0)
FRAMES = torch.cat(BATCHES).split(1)
PATIENCE = 60  # seconds before a hang is called one


class Held(nn.Module):
    """Tent, stopped after its step with the parameters spoiled, until it is let go."""

    def __init__(self):
        super().__init__()
        self.inner = host("tent", lr=0.02)
        self.model, self.reset = self.inner.model, self.inner.reset
        self.entered, self.go = threading.Event(), threading.Event()

    def forward(self, x):
        self.inner(x)
        good = self.model.bn1.bias.data
        self.model.bn1.bias.data = good * math.nan
        self.entered.set()
        assert self.go.wait(PATIENCE)
        self.model.bn1.bias.data = good


def replay(method, batches, schedule):
    """What a runner with that schedule predicted, without any thread."""
    pending = list(schedule)
    for t, x in enumerate(batches):
        while pending and pending[0].served <= t:
            method(batches[pending.pop(0).batch])
        with torch.no_grad():
            yield method.model(x)


def settle(runner):
    with runner.paused():
        pass


def tiny_tent(device="cpu", delay=lambda: None):
    torch.manual_seed(0)
    layers = nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 5)
    model = tent.configure_model(nn.Sequential(*layers).to(device))
    method = tent.Tent(model, torch.optim.SGD(tent.collect_params(model)[0], lr=0.01, momentum=0.9))
    method.register_forward_pre_hook(lambda *_: delay())
    return method


@pytest.mark.parametrize("priority", ["shared", "server"])
def test_predictions_neither_wait_for_an_update_nor_see_half_of_it(priority):
    method, twin = Held(), host("tent", lr=0.02)
    with TRTA(method, priority=priority) as runner, torch.no_grad():
        runner(BATCHES[0])
        assert method.entered.wait(PATIENCE)
        during = [runner(x) for x in BATCHES[1:4]]
        assert runner.updates == 0
        method.go.set()
        assert same(during, [twin.model(x) for x in BATCHES[1:4]])
        settle(runner)
        assert (runner.updates, runner.schedule) == (1, [(0, 4)])
        twin(BATCHES[0])
        assert torch.equal(runner(BATCHES[4]), twin.model(BATCHES[4]))
    assert runner.schedule == [(0, 4), (4, 5)]


@pytest.mark.parametrize("priority", ["shared", "server"])
def test_a_thousand_randomly_timed_hand_overs_replay_exactly(priority):
    def nap(rng=random.Random(0)):  # noqa: B008
        time.sleep(rng.choice([0, 0.0002, 0.002, 0.008]))

    generator, batches, served = torch.Generator().manual_seed(0), [], []
    with TRTA(tiny_tent(delay=nap), priority=priority) as runner:
        while runner.updates < 1000:
            batches.append(torch.randn(3, 4, generator=generator))
            served.append(runner(batches[-1]))
            nap()
    assert len(batches) > runner.updates == len(runner.schedule)
    assert same(served, list(replay(tiny_tent(), batches, runner.schedule)))


@pytest.mark.parametrize("delay", [0, 1, 2, 3, 8, 20])
def test_fixed_delay(delay):
    with TRTA(host("eta", lr=0.02), delay=delay) as runner:
        served = [runner(x) for x in BATCHES]
    k = max(delay, 1)
    assert runner.schedule == [(t, t + k) for t in range(0, 8, k)]
    assert same(served, list(replay(host("eta", lr=0.02), BATCHES, runner.schedule)))


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_the_caller_may_overwrite_its_batch_in_any_mode(mode):
    overwritten, method, twin = threading.Semaphore(0), host("tent"), host("tent")
    method.register_forward_pre_hook(lambda *_: overwritten.acquire(timeout=PATIENCE) and None)
    with mode(), TRTA(method, delay=1) as runner:
        buffer = torch.empty_like(BATCHES[0])
        for x in BATCHES:
            logits = runner(buffer.copy_(x))
            buffer.zero_()
            overwritten.release()
            assert torch.equal(logits, twin(x)) and not logits.requires_grad


def test_the_adapter_follows_the_callers_autocast():
    twin = host("sar", lr=0.02)
    with torch.autocast("cpu", torch.bfloat16), TRTA(host("sar", lr=0.02), delay=1) as runner:
        for x in BATCHES:
            assert torch.equal(runner(x.bfloat16()).float(), twin(x.bfloat16()))


@pytest.mark.parametrize("delay", [None, 1, 50])
@pytest.mark.parametrize("next_step", ["call", "close", "reset"])
def test_an_error_in_the_adapter_reaches_the_caller(delay, next_step):
    def explode():
        raise KeyError("from the adapter")

    runner, x = TRTA(tiny_tent(delay=explode), delay=delay), torch.ones(2, 4)
    runner(x)
    settle(runner)
    with pytest.raises(KeyError, match="from the adapter") as caught:
        runner(x) if next_step == "call" else getattr(runner, next_step)()
    assert "explode" in "".join(traceback.format_tb(caught.tb)) and runner.updates == 0
    runner.close()


@pytest.mark.parametrize("action", ["close", "reset"])
@pytest.mark.parametrize("delay", [None, 3])
def test_closing_or_resetting_in_mid_update_waits_for_it(action, delay):
    method = Held()
    with TRTA(method, delay, "server") as runner:
        first = runner(BATCHES[0])
        assert method.entered.wait(PATIENCE)
        thread = threading.Thread(target=getattr(runner, action))
        thread.start()
        assert torch.equal(runner(BATCHES[0]), first) and thread.is_alive()
        method.go.set()
        thread.join(PATIENCE)
        assert not thread.is_alive() and method.model.bn1.bias.isfinite().all()
        assert runner.updates == len(runner.schedule) == (action == "close")
        if action == "reset":
            assert torch.equal(runner(BATCHES[0]), first)
    with pytest.raises(RuntimeError, match="closed"):
        runner(BATCHES[0])
    assert not [t for t in threading.enumerate() if t.name.startswith("trta")]


@pytest.mark.parametrize("delay", [None, 0, 2])
def test_a_pause_holds_the_method_still_while_another_thread_serves(delay):
    method, stop, calls = tiny_tent(), threading.Event(), threading.Semaphore(0)

    def serve():
        while not stop.is_set():
            runner(torch.randn(3, 4))
            calls.release()

    with TRTA(method, delay, "server") as runner:
        server = threading.Thread(target=serve)
        server.start()
        try:
            for _ in range(20):
                with runner.paused():
                    saved = deepcopy(method.state_dict())
                    while calls.acquire(blocking=False):
                        pass
                    assert all(calls.acquire(timeout=PATIENCE) for _ in range(3))
                    assert same(method.state_dict(), saved)
                assert all(calls.acquire(timeout=PATIENCE) for _ in range(4))
        finally:
            stop.set()
            server.join()
    assert runner.updates > 0


def test_with_priority_the_adapter_stands_still_during_a_prediction():
    events, serving = [], threading.Event()
    method = tiny_tent(delay=lambda: serving.wait(PATIENCE) and None)

    def note(*_):
        if threading.current_thread() is not threading.main_thread():
            events.append("adapting")
        elif events:
            serving.set()
            time.sleep(0.2)  # ample time for an adapter that does not give way
            events.append("served")

    method.model.register_forward_hook(note)
    with TRTA(method, priority="server") as runner:
        runner(torch.ones(2, 4))
        events.append("handed over")
        runner(torch.ones(2, 4))
    assert events == ["handed over", "served", "adapting"]


def test_the_serving_copies_share_frozen_weights():
    method = host("tent")
    for copy in TRTA(method)._copies:
        assert copy.model.fc.weight is method.model.fc.weight
        assert copy.model.bn1.weight.data_ptr() != method.model.bn1.weight.data_ptr()


def test_other_peoples_methods_publish_their_buffers():
    class Tracker:
        model = fixture.resnet(0)

        def __call__(self, x):
            self.model.train()(x)
            self.model.eval()

    with TRTA(Tracker(), delay=1) as runner:
        first = runner(BATCHES[0])
        settle(runner)
        expected = Tracker.model(BATCHES[0])
        assert torch.equal(runner(BATCHES[0]), expected) and not torch.equal(first, expected)


@pytest.mark.parametrize("chunk", [1, 4])
def test_frames_are_served_with_the_statistics_of_the_last_update(chunk):
    twin, plain = host("tent", lr=0.02), fixture.resnet(0)
    with TRTA(host("tent", lr=0.02), delay=1, adapt_batch=32) as runner:
        for batch in BATCHES[:4]:
            served = torch.cat([runner(frames) for frames in batch.split(chunk)])
            assert_close(served, plain(batch), rtol=0, atol=1e-3)
            x = batch
            for layer in plain.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.running_var, layer.running_mean = torch.var_mean(x, (0, 2, 3), False)
                x = x if list(layer.children()) else layer(x).detach()
            twin(batch)
            plain.load_state_dict(twin.model.state_dict(), strict=False)
    per_batch = 32 // chunk
    assert runner.schedule == [(per_batch * n - 1, per_batch * n) for n in range(1, 5)]


@pytest.mark.parametrize("build", [lambda: host("sar"), small_cema])
def test_a_frame_does_not_depend_on_its_neighbours(build):
    with TRTA(build(), delay=1, adapt_batch=32) as runner:
        for x in BATCHES[:2]:
            with runner.paused():
                assert_close(runner(x[:8])[:1], runner(x[:1]), rtol=0, atol=1e-3)
            runner(x)


def test_bad_frames_publish_nothing_and_reset_forgets_statistics():
    with TRTA(host("tent"), delay=1, adapt_batch=32) as runner:
        source = runner(FRAMES[0])
        runner(BATCHES[1])
        adapted = runner(FRAMES[0])
        runner(BATCHES[2] * math.nan)
        assert torch.equal(runner(FRAMES[0]), adapted) and not torch.equal(adapted, source)
        runner.reset()
        assert torch.equal(runner(FRAMES[0]), source)


@pytest.mark.parametrize("delay", [None, 2])
def test_frames_served_in_a_pause_are_never_learned_from(delay):
    method, seen = host("tent"), []
    method.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with TRTA(method, delay, adapt_batch=8) as runner:
        for number, frame in enumerate(FRAMES[:29]):
            with runner.paused() if 4 <= number < 25 else nullcontext():
                runner(frame)
    assert same(seen, [torch.cat(FRAMES[:4] + FRAMES[25:29])])


def test_a_slow_adapter_gets_the_latest_frames_and_no_backlog():
    method, seen = Held(), []
    method.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with TRTA(method, adapt_batch=8) as runner:
        for frame in FRAMES[:100]:
            runner(frame)
        backlog = len(runner._frames)
        method.go.set()
        settle(runner)
        runner(FRAMES[100])
    assert backlog == 8 and same(seen, [torch.cat(FRAMES[:8]), torch.cat(FRAMES[93:101])])


@pytest.mark.parametrize(
    "options",
    [
        {"delay": -1},
        {"delay": 1.5},
        {"priority": "fast"},
        {"adapt_batch": 1},
        {"delay": 0, "adapt_batch": 8},
    ],
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        TRTA(host("tent"), **options)


def test_pasted_alone_it_exits_cleanly_with_an_update_running(tmp_path):
    for module in (tent, trta_runner):
        shutil.copy(module.__file__, tmp_path)
    script = """if True:
        import time, torch, tent, trta_runner
        layers = torch.nn.Linear(4, 4), torch.nn.LayerNorm(4)
        model = tent.configure_model(torch.nn.Sequential(*layers))
        method = tent.Tent(model, torch.optim.SGD(tent.collect_params(model)[0], lr=0.1))
        method.register_forward_pre_hook(lambda *_: time.sleep(0.5))
        method.register_forward_hook(lambda *_: print("whole"))
        trta_runner.TRTA(method, priority="server")(torch.rand(2, 4))
    """
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "whole\n", "")
