"""The guard: adaptation that can be left running on a camera.

A camera's neighbouring frames show the same thing, and a method that learns from them as they come
makes the model worse. The guard remembers only frames that show something new. Half of them teach
the method; on the other half the adapted model must seem better than the source, or the source is
served. When the frames change in kind, as when fog lifts, the guard starts again.

    guard = trta_guard.Guard(method)  # a method that has not learned yet, already on its device
    logits = guard(x)  # images (B, C, H, W), for any B; or give the guard to trta_runner.TRTA
    guard.status  # what is served, and why
    guard.model  # that network: plain, with fixed statistics, ready to save or export
"""

import logging
import math
import random
from collections import deque
from contextlib import ExitStack
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

__all__ = ["Guard"]

FORMAT = 1  # of state_dict()
ALIKE = 0.8  # a frame is new if its thumbnail's cosine with each of the last 64 new ones is less
HELD = 64  # frames to learn from, and as many to judge on
HORIZON = 512  # each of the two samples reaches back about this many of its frames
FIRST, NEXT = 24, 16  # frames to learn from that the first update waits for, and each later one
RECENT, CHANGE = 16, 2.3  # the last frames are of another kind if this many deviations away
Scene = dict[str, Any]  # its number, frame and traits; once judged on, the source's logits
log = logging.getLogger("trta_guard")


class Guard(nn.Module):
    """Serves what `method` has learned while its `advantage` over the source exceeds `margin`."""

    lessons: list[Scene]  # to learn from
    tests: list[Scene]  # to judge on

    def __init__(self, method: Any, margin: float = 0.09) -> None:
        super().__init__()
        if reason := getattr(method, "inline_only", None):
            raise ValueError(f"{type(method).__name__} cannot be guarded: {reason}")
        self.method, self.margin = method, margin
        self.model = plain(method.model)
        self.rivals = plain(method.model), plain(method.model)  # the source and the candidate
        self.forget()

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            logits = self.model(x)
        self.adapt_only(x)
        return logits

    @torch.inference_mode(False)
    def adapt_only(self, x: Tensor) -> bool:
        """Remember the new scenes in `x`; update if enough have gathered. Did `model` change?"""
        if x.ndim != 4:
            raise ValueError(f"the guard takes images (B, C, H, W), not shape {tuple(x.shape)}")
        before = self.status
        for frame in x.detach().cpu():
            if self.is_new(frame):
                self.remember(frame)
                if self.has_changed():
                    self.start_again("the frames have changed in kind")
        if self.unlearned >= NEXT and min(len(self.lessons), len(self.tests)) >= FIRST:
            self.update(x.device)
        return any(self.status[key] != before[key] for key in ("updates", "fallbacks"))

    def update(self, device: torch.device) -> None:
        source, candidate = self.rivals
        lessons, self.unlearned = frames(self.lessons, device), 0
        self.method(lessons)
        with torch.no_grad():
            take_over(candidate, self.method.model, lessons)
            if unseen := [scene for scene in self.tests if "logits" not in scene]:
                for scene, logits in zip(unseen, source(frames(unseen, device)).cpu(), strict=True):
                    scene["logits"] = logits
            before = torch.stack([scene["logits"] for scene in self.tests])
            score = advantage(candidate(frames(self.tests, device)).cpu(), before)
        self.note(updates=self.status["updates"] + 1, advantage=score)
        if score is not None and score > self.margin:
            self.serve("adapted", "it seems better than the source on frames it has not learned")
        else:
            self.serve("source", "the adapted model does not seem better")
            if score is None or score < -self.margin:
                self.method.reset()

    def is_new(self, frame: Tensor) -> bool:
        small = F.adaptive_avg_pool2d(frame.float(), 8)
        pattern = (small - small.mean((1, 2), keepdim=True)).flatten()
        if not pattern.norm() > 1e-3 * small.norm():  # blank, or not finite
            return False
        pattern /= pattern.norm()
        if self.thumbnails and (torch.stack([*self.thumbnails]) @ pattern).max() >= ALIKE:
            return False
        self.thumbnails.append(pattern)
        return True

    def remember(self, frame: Tensor) -> None:
        """Reservoir sampling. Runs of 8 go to each sample in turn, to keep near twins together."""
        if self.lessons and frame.shape != (shape := self.lessons[0]["frame"].shape):
            frame = F.interpolate(frame[None].float(), shape[1:], mode="area")[0].to(frame.dtype)
        scene: Scene = {"number": self.count, "frame": frame.clone(), "traits": traits(frame)}
        self.recent.append(scene["traits"])
        sample = self.tests if self.count // 8 % 2 else self.lessons
        place = len(sample)
        if place == HELD:
            place = random.Random(self.count).randrange(min(self.count // 2, HORIZON))
        if place < HELD:
            sample[place : place + 1] = [scene]
            self.unlearned += sample is self.lessons
        self.count += 1
        self.note(scenes=len(self.lessons) + len(self.tests))

    def has_changed(self) -> bool:
        """Whether the recent frames' mean traits are far from the others' (Mahalanobis)."""
        held = self.lessons + self.tests
        older = [scene["traits"] for scene in held if scene["number"] < self.count - RECENT]
        if len(older) < 2 * RECENT:
            return False
        usual = torch.stack(older)
        gap = torch.stack([*self.recent]).mean(0) - usual.mean(0)
        spread = usual.T.cov() + 1e-4 * torch.eye(len(gap))
        return bool(gap @ torch.linalg.solve(spread, gap) > CHANGE**2)

    def serve(self, choice: str, reason: str) -> None:
        with torch.no_grad():
            winner = own(self.rivals[choice == "adapted"])
            for name, tensor in own(self.model).items():
                tensor.copy_(winner[name])
        if choice != self.status["serving"]:
            log.info("serving the %s model: %s", choice, reason)
            self.note(fallbacks=self.status["fallbacks"] + (choice == "source"))
        self.note(serving=choice, reason=reason)

    def note(self, **news: Any) -> None:
        self.status: dict[str, Any] = self.status | news  # replaced whole, for other threads

    def start_again(self, reason: str) -> None:
        self.serve("source", reason)
        self.method.reset()
        self.lessons, self.tests, self.count, self.unlearned = [], [], 0, 0
        self.note(scenes=0, advantage=None)

    def forget(self) -> None:
        self.lessons, self.tests = [], []
        self.thumbnails: deque[Tensor] = deque(maxlen=64)
        self.recent: deque[Tensor] = deque(maxlen=RECENT)
        self.count = self.unlearned = 0
        self.status = {"serving": "source", "reason": "too few scenes so far", "advantage": None}
        self.note(scenes=0, updates=0, fallbacks=0)

    @torch.inference_mode(False)
    def reset(self) -> None:
        """Forget everything that was seen or learned."""
        self.start_again("it was reset")
        self.forget()

    def train(self, mode: bool = True) -> Any:
        """Change nothing: the served model stays in eval mode, and the method in its own."""
        return self

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "samples": [[dict(scene) for scene in s] for s in (self.lessons, self.tests)],
            "latest": [list(self.thumbnails), list(self.recent)],
            "counts": [self.count, self.unlearned],
            "status": self.status,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        if state.get("format") != FORMAT:
            raise ValueError(f"the checkpoint has format {state.get('format')}; expected {FORMAT}")
        self.forget()
        self.lessons, self.tests = (
            [{k: v.cpu() if isinstance(v, Tensor) else v for k, v in scene.items()} for scene in s]
            for s in state["samples"]
        )
        for latest, saved in zip((self.thumbnails, self.recent), state["latest"], strict=True):
            latest.extend(tensor.cpu() for tensor in saved)
        self.count, self.unlearned = state["counts"]
        self.status = dict(state["status"])


def advantage(adapted: Tensor, source: Tensor) -> float | None:
    """How much better the adapted model's logits look, in nats; None if they are not finite."""
    (doubt, variety), (old_doubt, old_variety) = entropies(adapted), entropies(source)
    spread = variety - old_variety
    # Harm spreads the predictions too. Among few classes it leaves them sure, so it earns less.
    credit = min(math.log10(adapted[0].numel()), 3) / 4
    score = old_doubt - doubt + spread.where(spread < 0, credit * spread)
    return float(score) if score.isfinite() else None


def entropies(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The mean entropy of the predictions, and the entropy of their mean."""
    z = logits.float().reshape(len(logits), -1)
    z = z if z.shape[1] > 1 else F.pad(z, (1, 0))  # one logit stands for two classes
    z = z - z.mean(1, keepdim=True)
    p = (2 * z / z.std()).softmax(1)  # at a common scale, as scaling changes no prediction
    return torch.special.entr(p).sum(1).mean(), torch.special.entr(p.mean(0)).sum()


def traits(frame: Tensor) -> Tensor:
    """Log contrast at five scales, and brightness: what weather, noise and blur change."""
    x, details = frame[None].float(), []
    brightness = x.mean()
    for _ in range(4):
        coarse = F.avg_pool2d(x, 2, ceil_mode=True)
        details.append(x - F.interpolate(coarse, x.shape[2:]))
        x = coarse
    details.append(x - x.mean((2, 3), keepdim=True))
    energy = torch.stack([detail.square().mean() for detail in details])
    return torch.cat([(energy + 1e-6 * energy.sum()).log() / 2, brightness[None]])


def frames(scenes: list[Scene], device: torch.device) -> Tensor:
    return torch.stack([scene["frame"] for scene in scenes]).to(device)


@torch.inference_mode(False)
def plain(model: nn.Module) -> nn.Module:
    """A copy that shares the frozen weights, and whose BatchNorm has the source's statistics."""
    shared: dict[int, Any] = {id(p): p for p in model.parameters() if not p.requires_grad}
    for layer in model.modules():  # computed weights, which deepcopy refuses
        shared |= {id(t): t.detach() for t in vars(layer).values() if getattr(t, "grad_fn", None)}
    copy = deepcopy(model, shared).eval()
    for name, layer in copy.named_modules():
        if isinstance(layer, BatchNorm) and hasattr(layer, "source_mean"):
            mean, var = layer.get_buffer("source_mean"), layer.get_buffer("source_var")
            del layer.running_mean, layer.running_var
            layer.register_buffer("running_mean", mean.clone())
            layer.register_buffer("running_var", var.clone())
            layer.track_running_stats = True
            for key, hook in list(layer._forward_pre_hooks.items()):
                if getattr(hook, "__name__", "") == "choose_statistics":
                    del layer._forward_pre_hooks[key]
        elif isinstance(layer, BatchNorm) and layer.running_mean is None:
            remedy = "prepare the model with trta's configure_model, which keeps them"
            raise ValueError(f"BatchNorm layer {name!r} has no source statistics: {remedy}")
    return copy


def own(model: nn.Module) -> dict[str, Tensor]:
    """The tensors that an update may change."""
    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
    return dict(chain(trained, model.named_buffers()))


def take_over(candidate: nn.Module, learned: nn.Module, x: Tensor) -> None:
    """Copy what was learned. Each BatchNorm layer that adapts gets the statistics of images `x`."""
    adapting = {
        name
        for name, m in learned.named_modules()
        if isinstance(m, BatchNorm)
        and (m.training or hasattr(m, "source_mean") or getattr(m.weight, "requires_grad", False))
    }
    news = own(learned)
    for name, tensor in own(candidate).items():
        if tensor.requires_grad or name.rpartition(".")[0] not in adapting:
            tensor.copy_(news[name])

    def measure(layer: Any, inputs: tuple[Tensor]) -> None:
        mean, var = layer.running_mean.zero_(), layer.running_var.zero_()  # they may hold a NaN
        F.batch_norm(inputs[0], mean, var, training=True, momentum=1.0)

    with ExitStack() as hooks:
        for name in adapting:
            hooks.enter_context(candidate.get_submodule(name).register_forward_pre_hook(measure))
        if adapting:
            candidate(x)
