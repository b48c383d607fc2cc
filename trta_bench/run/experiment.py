"""The one step that reads the flags: it fills in every default and builds a run's objects."""

import warnings
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

import tent

from .. import data, machine, methods, models, userfiles
from ..settings import Settings
from . import demo
from .cache import Cache, remember_logits
from .export import Export
from .score import Schedule
from .stream import Stream, shifted_stream, source_stream

ALONE = "or go without a reference: --method tent, or --ref-mode history"
ONE_IMAGE = "one image's BatchNorm statistics ruin accuracy: add --guard or --adapt-batch 64"


class Contender(NamedTuple):
    name: str
    method: Any
    schedule: Schedule
    learns: bool


@dataclass(frozen=True)
class Experiment:
    settings: Settings  # resolved, and only for the record, like
    provenance: dict[str, Any]  # the weights, digests, versions and hardware
    stream: Stream
    contender: Contender
    rivals: list[Contender]
    export: Export | None
    generates: bool  # corruptions into the cache
    timed: bool  # no logits come from the cache


def prepare(settings: Settings, stack: ExitStack, exports: bool = False) -> Experiment:
    """Refuses what it can before it loads a model. `stack` must stay open until the run ends."""
    methods.check(settings)
    settings, (entry, plugin) = with_defaults(settings), methods.parse(settings.method)
    roles, size, cache = methods.roles(settings), input_size(settings), Cache()
    stack.callback(cache.close)
    if settings.delay is not None and settings.device.startswith("cuda"):
        stack.enter_context(machine.deterministic())  # EATA and RMT learn as they are built
    specs = {key: userfiles.split(getattr(settings, key)) for key in ("method", *roles)}
    digests = {key: spec.digest() for key, spec in specs.items() if spec}
    stream = shifted_stream(settings, size, settings.batch_size or 1, cache)
    source = entry.needs_source and source_stream(settings, size, stream, entry.fisher_images)
    generates = caches_images(settings, stream, size, cache)

    loaded, weights = {}, {}
    for role in roles:
        file = getattr(settings, f"{role}_weights")
        if settings.dataset == "demo":
            model, settings = demo.load_model(settings, role)
        else:
            model = models.load(getattr(settings, role), file, settings.image_size)
        name = getattr(settings, role)
        loaded[role], classes = fitted(model, name, size, stream.dataset, settings)
        weights[role] = models.describe(name, file)
    settings, base = with_rates(settings, weights), loaded["base"]

    rivals = unadapted(base, settings) if settings.compare or settings.dataset == "demo" else []
    plain = deepcopy(base) if exports else None
    method = methods.build(settings, base, loaded.get("ref"), source)
    alone = stream.batch_size == 1 and not (settings.adapt_batch or settings.guard)
    if alone and any(hasattr(layer, "source_mean") for layer in base.modules()):
        warnings.warn(ONE_IMAGE, stacklevel=2)
    schedule = Schedule(settings.delay, settings.fps, settings.adapt_batch)
    contender = Contender(settings.method, method, schedule, entry.learns or settings.guard)
    if settings.method == "source":
        contender = Contender("source", method, Schedule(0, settings.fps), False)

    # A method with a reference of its own making, as CEMA, may keep state in it even when frozen.
    stateless = settings.method == "augr" or (plugin and not entry.takes("reference"))
    fixed = settings.delay is not None and settings.device == "cpu" and not settings.timed
    frozen = "ref" in roles and settings.ref_mode == "frozen"
    reuses = stateless and fixed and frozen and not settings.guard  # whose batches seldom recur
    if reuses := reuses and cache.reserve(len(stream), 4 * classes * stream.batch_size):
        remember_logits(loaded["ref"], size, cache)
    provenance = {"weights": weights, **machine.describe(torch.device(settings.device))}
    provenance |= {"digests": digests} if digests else {}
    export = None if plain is None else Export(method, plain)
    return Experiment(
        settings, provenance, stream, contender, rivals, export, generates, not reuses
    )


def caches_images(settings: Settings, stream: Stream, size: int, cache: Cache) -> bool:
    """Whether the stream has generated corruptions, and the cache has room for them all."""
    corrupted = set(settings.corruption) - {"clean"} or settings.order is not None
    if settings.dataset != "folder" or not corrupted:
        return False
    images = sum(len({*zip(s.domain, s.scenes, strict=True)}) for s in stream.segments)
    if not (fits := cache.reserve(images, size**2)):
        cache.limit = 0  # and so nothing else is cached
    return fits


def unadapted(base: Any, settings: Settings) -> list[Contender]:
    """Where the method gathers single frames, batch statistics are of as many."""
    gathers = settings.adapt_batch or (settings.guard and settings.batch_size == 1)
    schedule = Schedule(1, None, methods.update_size(settings)) if gathers else Schedule(0)
    statistics = methods.Source(tent.configure_model(deepcopy(base)))
    return [
        Contender("source", methods.Source(deepcopy(base)), Schedule(0), False),
        Contender("batch_statistics", statistics, schedule, False),
    ]


def with_defaults(settings: Settings) -> Settings:
    """All but the learning rates, which depend on the weights that could be fetched."""
    device = machine.choose_device(settings.device)
    precision = machine.choose_precision(settings.precision, device)
    settings = replace(settings, device=str(device), precision=precision)
    usual_batch = demo.shape(settings)[0] if settings.dataset == "demo" else 64
    entry, _ = methods.parse(settings.method)
    in_line = entry.baseline or getattr(entry.cls, "inline_only", None)
    live = settings.fps or settings.adapt_batch or not in_line
    if settings.dataset == "cifar10-c" and not settings.base:
        raise ValueError("cifar10-c has no default model: give --base, such as FILE.py:FUNCTION")
    return replace(
        settings,
        base=settings.base or ("resnext29" if settings.dataset == "cifar100-c" else "resnet50"),
        batch_size=settings.batch_size or usual_batch,
        delay=0 if settings.delay is None and not live else settings.delay,
        workers=machine.choose_workers(device) if settings.workers is None else settings.workers,
    )


def with_rates(settings: Settings, weights: dict[str, str]) -> Settings:
    """A learning rate that nothing uses is not recorded."""
    entry, ref_lr = methods.parse(settings.method)[0], None
    if not entry.takes("optimizer"):
        return replace(settings, lr=None, ref_lr=None)
    lr = methods.default_lr(settings, str(settings.base))
    if settings.dataset == "demo" and not entry.baseline:
        lr = demo.learning_rate(lr, weights["base"])
    lr = lr if settings.lr is None else settings.lr
    if "ref" in weights and settings.ref_mode == "adapt":
        ref_lr = methods.default_lr(settings, settings.ref)
        ref_lr = ref_lr if settings.ref_lr is None else settings.ref_lr
    return replace(settings, lr=lr, ref_lr=ref_lr)


def input_size(settings: Settings) -> int:
    """The side of the stream's images, which every model of the run must accept."""
    cifar = settings.dataset in data.CIFAR
    if cifar and settings.image_size not in (None, 32):
        raise ValueError(f"{settings.dataset} has images of 32 pixels: change --image-size")
    size = settings.image_size or (32 if cifar else models.image_size(str(settings.base)))
    if not size:
        raise ValueError(f"give --image-size N, the side in pixels that {settings.base} takes")
    for role in methods.roles(settings):
        name = getattr(settings, role)
        rigid = name == "resnext29" or not settings.image_size
        wanted = models.image_size(name)
        if rigid and models.config(name)["fixed_input_size"] and wanted != size:
            remedy = "another --base" if role == "base" else f"another --ref, {ALONE}"
            remedy += "" if name == "resnext29" else f"; or resize it with --image-size {size}"
            raise ValueError(f"{name} takes images of {wanted} pixels, not {size}: choose {remedy}")
    return size


def fitted(
    model: Any, name: str, size: int, dataset: data.Dataset, settings: Settings
) -> tuple[Any, int]:
    """The model on its device, with one logit for each of the data set's classes, and how many."""
    device, own = torch.device(settings.device), bool(userfiles.split(name))
    normalize = not settings.no_normalize or name == "resnext29"  # that one always did it itself
    models.deploy(model, device, settings.precision, normalize=normalize, own=own)
    classes = models.count_classes(model, name, torch.rand(2, 3, size, size, device=device))
    if dataset.keep_logits and classes == 1000:
        models.keep_classes(model, dataset.keep_logits)
        classes = len(dataset.keep_logits)
    if dataset.classes and classes != len(dataset.classes):
        raise ValueError(
            f"{name} predicts {classes} classes, but the data has {len(dataset.classes)}"
            f" ({dataset.classes[0]!r} to {dataset.classes[-1]!r}): give matching weights with"
            " --base-weights and --ref-weights, or all of the model's class names with --classes"
            + (f", {ALONE}" if name != settings.base else "")
        )
    return model, classes
