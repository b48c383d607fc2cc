"""Building a method by name. One of ours has a line in `METHODS`; a user's is FILE.py:CLASS."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from types import UnionType
from typing import Any, Union, get_args, get_origin

import torch
from torch import Tensor, nn

import augr
import tent
from trta_guard import Guard

from . import data, models, userfiles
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
    path: str  # module.Class, or FILE.py:CLASS
    imagenet: Recipe = Recipe()
    cifar: Recipe = Recipe(ADAM, 1e-3)
    learns: bool = True
    cifar10: dict[str, Any] = field(default_factory=dict)  # options that differ from CIFAR-100's
    fisher_images: int | None = None  # so many source images give ETA its Fisher term

    @property
    def own(self) -> userfiles.Spec | None:
        return userfiles.split(self.path)

    @property
    def baseline(self) -> bool:
        return self.path.startswith(".") and not self.own

    @property
    def module(self) -> Any:
        if self.own:
            return self.own.module()
        return import_module(self.path.rpartition(".")[0], __package__)

    @property
    def cls(self) -> Any:
        return self.own.load() if self.own else getattr(self.module, self.path.rpartition(".")[2])

    @property
    def needs_source(self) -> bool:
        return self.takes("source") or bool(self.fisher_images)

    def helper(self, name: str) -> Any:
        """From the method's file, or that of a class that it extends. Else Tent's, if it trains."""
        files = [self.module, *map(inspect.getmodule, self.cls.__mro__)]
        files += [tent] if self.takes("optimizer") else []
        return next((getattr(file, name) for file in files if hasattr(file, name)), None)

    def takes(self, argument: str) -> bool:
        return argument in inspect.signature(self.cls).parameters


COTTA_CIFAR = Recipe(
    ADAM, 1e-3, {"confidence_threshold": 0.72, "restore_probability": 0.01, "symmetric": False}
)
TRIBE_CIFAR = Recipe(
    ADAM, 1e-3, {"statistics_rate": 0.05, "shared_fraction": 0.1, "entropy_fraction": 0.2}
)
FILTERED: Any = {"cifar": Recipe(ADAM, 1e-3, {"d_margin": 0.1}), "cifar10": {"d_margin": 0.4}}
EATA_CIFAR = Recipe(ADAM, 1e-3, {"d_margin": 0.1, "fisher_alpha": 1.0})
METHODS = {
    "source": Entry(f"{__name__}.Source", learns=False),
    "tent": Entry("tent.Tent"),
    "eta": Entry("eta.ETA", **FILTERED),
    "eata": Entry("eta.ETA", cifar=EATA_CIFAR, cifar10={"d_margin": 0.4}, fisher_images=2000),
    "sar": Entry("sar.SAR", cifar=Recipe(SGD, 2.5e-4)),
    "come": Entry("come.COME"),
    "cema": Entry("cema.CEMA", **FILTERED),
    "augr": Entry("augr.AUGR"),
    "lpr_fim": Entry("lpr_fim.LPR", cifar=Recipe(ADAM, 1e-3, {"lambda_aug": 3.0})),
    "lens": Entry("lens.Lens"),
    "bn_adapt": Entry(".baselines.bn_adapt.BNAdapt", learns=False),
    "cotta": Entry(".baselines.cotta.CoTTA", Recipe(NESTEROV, 0.01), COTTA_CIFAR),
    "rotta": Entry(".baselines.rotta.RoTTA", Recipe(ADAM, 1e-3)),
    "rmt": Entry(".baselines.rmt.RMT", Recipe(NESTEROV, 0.01)),
    "tribe": Entry(".baselines.tribe.TRIBE", Recipe(ADAM, 5e-4), TRIBE_CIFAR),
    "tea": Entry(".baselines.tea.TEA", Recipe(ADAM, 1e-5), Recipe(ADAM, 1e-5)),
    "roid": Entry(".baselines.roid.ROID", Recipe(NESTEROV, 2.5e-4)),
    "lame": Entry(".baselines.lame.LAME", learns=False),
    "t3a": Entry(".baselines.t3a.T3A"),
    "foa": Entry(".baselines.foa.FOA"),
}
PLUGINS = {"kd": augr.KD, "augr": augr.Plugin}
SCALARS = {bool, int, float, str, type(None)}
GIVEN = ("optimizer", "base_optimizer", "reference", "reference_optimizer", "source", "fishers")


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
    if spec := userfiles.split(name):
        host, plus, plugin = str(spec._replace(plugin="")), spec.plugin[:1], spec.plugin[1:]
        cls = spec.load()
        if not (inspect.isclass(cls) and issubclass(cls, nn.Module) and hasattr(cls, "reset")):
            raise ValueError(f"{host} must be an nn.Module class with a reset(), as Tent is")
    else:
        require_known(host, list(METHODS), "method")
    entry = METHODS.get(host, Entry(host))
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
    return entry.cifar if settings.dataset in data.CIFAR else entry.imagenet


def update_size(settings: Settings) -> int:
    """The images that an update learns from. The guard gathers its own."""
    return 64 if settings.guard else settings.adapt_batch or settings.batch_size or 64


def default_lr(settings: Settings, model: str) -> float:
    batch = update_size(settings)
    if lr := recipe(settings).lr:
        return lr
    if models.config(model)["architecture"].startswith(("vit", "deit")):
        return 0.001 * batch / 64
    shrinks = settings.method.partition("+")[0] in ("sar", "come")  # as their authors do
    return 0.00025 * min(batch / 32, 1) if shrinks else 0.00025


def check(settings: Settings) -> None:
    """Refuse what cannot be built, before any model is loaded."""
    entry, _ = parse(settings.method)
    split_options(settings)
    reason = getattr(entry.cls, "inline_only", None)
    if reason and settings.guard:
        raise ValueError(f"{settings.method} cannot run under the guard: {reason}")
    if reason and (settings.delay or settings.fps or settings.adapt_batch):
        raise ValueError(
            f"{settings.method} cannot run in the background, so use --delay 0: {reason}"
        )
    if settings.ref_mode == "history" and entry.takes("reference") and not entry.helper("Plugin"):
        raise ValueError(f"{settings.method} needs a second model: use --ref-mode adapt or frozen")


def split_options(settings: Settings) -> list[dict[str, Any]]:
    """--set, checked and dealt to method, plug-in, optimizer and `configure_model`."""
    entry, plugin = parse(settings.method)
    own = recipe(settings).options | (entry.cifar10 if settings.dataset == "cifar10-c" else {})
    plugged, optimizer, configuring = {}, {}, {}  # type: ignore[var-annotated]
    takers = [("", entry.helper("configure_model"), configuring), ("", entry.cls, own)]
    takers += [("augr.", plugin, plugged), ("", entry.helper("SAM"), optimizer)]
    if parent := entry.helper("Plugin"):  # AUGR, which takes the plug-in's arguments too
        takers += [("", parent, own), ("augr.", parent, own)]
    known = {
        prefix + name: (target, kinds)
        for prefix, cls, target in takers
        if cls
        for name, kinds in settable(cls).items()
    }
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
    if entry.takes("batch_size"):
        own.setdefault("batch_size", update_size(settings))
    return [own, plugged, optimizer, configuring]


def settable(cls: Any) -> dict[str, set[type]]:
    """The arguments that --set can give, with their types. Without a readable type, any will do."""
    found = {}
    for name, argument in [*inspect.signature(cls).parameters.items()][1:]:
        note = argument.annotation
        kinds = set(get_args(note)) if get_origin(note) in (Union, UnionType) else {note}
        if note is argument.empty or isinstance(note, str):
            named = argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
            kinds = SCALARS if named and name not in GIVEN else {object}
        if kinds <= SCALARS:
            found[name] = kinds
    return found


def build(settings: Settings, base: Any, reference: Any = None, source: Any = None) -> Any:
    """The method around loaded models. The learning rates of `settings` must be resolved."""
    entry, plugin = parse(settings.method)
    options, plugin_options, optimizer_options, configuring = split_options(settings)

    def prepare(model: nn.Module, lr: float | None) -> list[Any]:
        if configure := entry.helper("configure_model"):
            model = configure(model, **configuring)
        if lr is None or not entry.takes("optimizer"):
            return [model]
        params, optimizer = entry.helper("collect_params")(model)[0], recipe(settings).optimizer
        if sam := entry.helper("SAM"):
            return [model, sam(params, optimizer, lr=lr, **optimizer_options)]
        return [model, optimizer(params, lr=lr)]

    def make(*arguments: Any) -> Any:
        if entry.fisher_images:
            options["fishers"] = entry.module.fishers(arguments[0], source)
        try:
            inspect.signature(entry.cls).bind(*arguments, **options)
        except TypeError as error:
            usage = "it must take the model first, then any optimizer; give the rest with --set"
            raise ValueError(f"cannot build {settings.method} ({error}): {usage}") from None
        return entry.cls(*arguments, **options)

    adapts = settings.ref_mode == "adapt"
    ref_lr = settings.ref_lr if adapts else None
    try:
        with userfiles.blame():
            teacher = prepare(reference, ref_lr) if reference else ["history"]
            arguments = prepare(base, settings.lr) + (teacher if entry.takes("reference") else [])
            method = make(*arguments, *([source] if entry.takes("source") else []))
            if plugin and entry.takes("reference"):
                method = plugin(method, **plugin_options)
            elif plugin:
                method = plugin(method, make(*teacher) if adapts else teacher[0], **plugin_options)
    except AssertionError as error:  # the official interfaces assert
        raise ValueError(str(error)) from None
    if not isinstance(getattr(method, "model", None), nn.Module):
        raise ValueError(f"{settings.method} must keep the predicting network as self.model")
    if settings.precision == "bf16" and not (entry.baseline or entry.own):  # may write any weight
        models.store_frozen_in_bfloat16(method)
        if reference and adapts and settings.device == "cpu":
            models.unfuse_attention(reference)
    return Guard(method) if settings.guard and settings.method != "source" else method
