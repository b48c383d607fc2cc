"""Building a method by name. To add one, write its file and give it a line in `METHODS`."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from types import UnionType
from typing import Any, get_args

import torch
from torch import Tensor, nn

import augr

from . import models
from .settings import Settings, require_known

SGD = partial(torch.optim.SGD, momentum=0.9)
NESTEROV = partial(SGD, nesterov=True)
ADAM = torch.optim.Adam


@dataclass(frozen=True)
class Recipe:
    """The papers' settings on one family of data sets. Without `lr`, it follows the model."""

    optimizer: Callable[..., torch.optim.Optimizer] = SGD
    lr: float | None = None
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Entry:
    path: str  # module.Class
    imagenet: Recipe = Recipe()
    cifar: Recipe = Recipe(ADAM, 1e-3)
    learns: bool = True

    @property
    def baseline(self) -> bool:
        return self.path.startswith(".")

    @property
    def module(self) -> Any:
        return import_module(self.path.rpartition(".")[0], __package__)

    @property
    def cls(self) -> Any:
        return getattr(self.module, self.path.rpartition(".")[2])

    def takes(self, argument: str) -> bool:
        return argument in inspect.signature(self.cls).parameters


COTTA_CIFAR = Recipe(
    ADAM, 1e-3, {"confidence_threshold": 0.72, "restore_probability": 0.01, "symmetric": False}
)
TRIBE_CIFAR = Recipe(
    ADAM, 1e-3, {"statistics_rate": 0.05, "shared_fraction": 0.1, "entropy_fraction": 0.2}
)
METHODS = {
    "source": Entry(f"{__name__}.Source", learns=False),
    "tent": Entry("tent.Tent"),
    "eta": Entry("eta.ETA", cifar=Recipe(ADAM, 1e-3, {"d_margin": 0.1})),
    "sar": Entry("sar.SAR", cifar=Recipe(SGD, 2.5e-4)),
    "come": Entry("come.COME"),
    "cema": Entry("cema.CEMA", cifar=Recipe(ADAM, 1e-3, {"d_margin": 0.1})),
    "augr": Entry("augr.AUGR"),
    "lpr_fim": Entry("lpr_fim.LPR", cifar=Recipe(ADAM, 1e-3, {"lambda_aug": 3.0})),
    "bn_adapt": Entry(".baselines.bn_adapt.BNAdapt", learns=False),
    "cotta": Entry(".baselines.cotta.CoTTA", Recipe(NESTEROV, 0.01), COTTA_CIFAR),
    "rotta": Entry(".baselines.rotta.RoTTA", Recipe(ADAM, 1e-3)),
    "rmt": Entry(".baselines.rmt.RMT", Recipe(NESTEROV, 0.01)),
    "tribe": Entry(".baselines.tribe.TRIBE", Recipe(ADAM, 5e-4), TRIBE_CIFAR),
    "tea": Entry(".baselines.tea.TEA", Recipe(ADAM, 1e-5), Recipe(ADAM, 1e-5)),
    "lame": Entry(".baselines.lame.LAME", learns=False),
    "t3a": Entry(".baselines.t3a.T3A"),
    "foa": Entry(".baselines.foa.FOA"),
}
PLUGINS = {"kd": augr.KD, "augr": augr.Plugin}


class Source(nn.Module):
    """No adaptation."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.eval().requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)

    def reset(self) -> None:
        """There is nothing to forget."""


def parse(name: str) -> tuple[Entry, Any]:
    """A method's entry, and the class of its plug-in if it has one."""
    host, plus, plugin = name.partition("+")
    require_known(host, list(METHODS), "method")
    entry = METHODS[host]
    if not plus:
        return entry, None
    require_known(plugin, list(PLUGINS), "plug-in")
    if "extra_loss" not in inspect.signature(entry.cls.forward).parameters:
        raise ValueError(f"{host} takes no plug-in: use --method {host}")
    if plugin == "kd" and entry.takes("reference"):
        raise ValueError(f"{host} already learns from the reference: use {host} or {host}+augr")
    return entry, PLUGINS[plugin]


def roles(settings: Settings) -> list[str]:
    """The settings that name a model which this method needs."""
    entry, plugin = parse(settings.method)
    guided = (plugin or entry.takes("reference")) and settings.ref_mode != "history"
    return ["base", "ref"] if guided else ["base"]


def recipe(settings: Settings) -> Recipe:
    entry, _ = parse(settings.method)
    return entry.cifar if settings.dataset == "cifar100-c" else entry.imagenet


def default_lr(settings: Settings, model: str) -> float:
    batch = settings.adapt_batch or settings.batch_size or 64
    if lr := recipe(settings).lr:
        return lr
    if models.config(model)["architecture"].startswith(("vit", "deit")):
        return 0.001 * batch / 64
    shrinks = settings.method.startswith(("sar", "come"))  # as their authors do for small batches
    return 0.00025 * min(batch / 32, 1) if shrinks else 0.00025


def check(settings: Settings) -> None:
    """Refuse what cannot be built, before any model is loaded."""
    entry, _ = parse(settings.method)
    split_options(settings)
    in_background = settings.delay or settings.fps or settings.adapt_batch
    if in_background and (reason := getattr(entry.cls, "inline_only", None)):
        raise ValueError(
            f"{settings.method} cannot run in the background, so use --delay 0: {reason}"
        )
    if settings.ref_mode == "history" and entry.takes("reference") and entry.cls is not augr.AUGR:
        raise ValueError(f"{settings.method} needs a second model: use --ref-mode adapt or frozen")


def split_options(settings: Settings) -> list[dict[str, Any]]:
    """--set, checked against the signatures of method, plug-in and optimizer, and dealt to them."""
    entry, plugin = parse(settings.method)
    own, plugged, optimizer = dict(recipe(settings).options), {}, {}  # type: ignore[var-annotated]
    takers = [("", entry.cls, own), ("augr.", plugin, plugged)]
    takers += [("", getattr(entry.module, "SAM", None), optimizer)]
    if entry.cls is augr.AUGR:
        takers += [("", augr.Plugin, own), ("augr.", augr.Plugin, own)]
    known = {}
    for prefix, cls, target in takers:
        for name, argument in inspect.signature(cls).parameters.items() if cls else ():
            note = argument.annotation
            kinds = set(get_args(note)) if isinstance(note, UnionType) else {note}
            if kinds <= {bool, int, float, str, type(None)}:
                known[prefix + name] = target, kinds
    for name, value in settings.set.items():
        require_known(name, list(known), f"argument of {settings.method}")
        target, kinds = known[name]
        if type(value) not in kinds and not (type(value) is int and float in kinds):
            wanted = " or ".join(sorted(kind.__name__ for kind in kinds))
            raise ValueError(f"--set {name} must be of type {wanted}, not {value!r}")
        if type(value) is float and not math.isfinite(value):
            raise ValueError(f"--set {name} must be finite, not {value}")
        target[name.removeprefix("augr.")] = value
    if entry.takes("seed"):
        own.setdefault("seed", settings.seed)
    return [own, plugged, optimizer]


def build(settings: Settings, base: Any, reference: Any = None, source: Any = None) -> Any:
    """The method around loaded models. The learning rates of `settings` must be resolved."""
    entry, plugin = parse(settings.method)
    options, plugin_options, optimizer_options = split_options(settings)
    module = entry.module

    def prepare(model: nn.Module, lr: float | None) -> list[Any]:
        model = module.configure_model(model) if hasattr(module, "configure_model") else model
        if lr is None or not entry.takes("optimizer"):
            return [model]
        params, optimizer = module.collect_params(model)[0], recipe(settings).optimizer
        if hasattr(module, "SAM"):
            return [model, module.SAM(params, optimizer, lr=lr, **optimizer_options)]
        return [model, optimizer(params, lr=lr)]

    adapts = settings.ref_mode == "adapt"
    ref_lr = settings.ref_lr if adapts else None
    try:
        teacher = prepare(reference, ref_lr) if reference else ["history"]
        arguments = prepare(base, settings.lr) + (teacher if entry.takes("reference") else [])
        method = entry.cls(*arguments, *([source] if entry.takes("source") else []), **options)
        if plugin and entry.takes("reference"):
            method = plugin(method, **plugin_options)
        elif plugin:
            guide = entry.cls(*teacher, **options) if adapts else teacher[0]
            method = plugin(method, guide, **plugin_options)
    except AssertionError as error:  # the official interfaces assert
        raise ValueError(str(error)) from None
    if settings.precision == "bf16" and not entry.baseline:  # baselines may write frozen weights
        models.store_frozen_in_bfloat16(method)
        if reference and adapts and settings.device == "cpu":
            models.unfuse_attention(reference)
    return method
