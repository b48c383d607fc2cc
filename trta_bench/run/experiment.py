"""From settings to the data and the method of one run, with every default filled in."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import data, machine, methods, models
from ..settings import Settings
from . import corruptions, demo

ALONE = "or go without a reference: --method tent, or --ref-mode history"


@dataclass
class Experiment:
    settings: Settings
    dataset: data.Dataset
    segments: list[data.Segment]
    base: Any
    reference: Any
    source: "SourceImages | None"

    def weights(self) -> dict[str, str]:
        found = {"base": models.describe(str(self.settings.base), self.settings.base_weights)}
        if self.reference:
            found["ref"] = models.describe(self.settings.ref, self.settings.ref_weights)
        return found

    def batches(self) -> Iterator[data.Batch]:
        size, workers = self.settings.batch_size or 1, self.settings.workers or 0
        pin = self.settings.device.startswith("cuda")
        return data.stream(self.dataset, self.segments, size, workers=workers, pin_memory=pin)


class SourceImages:
    """Clean batches for RMT and FOA, the same at every pass, labelled as the test stream is."""

    def __init__(self, settings: Settings, classes: list[str], size: int) -> None:
        if not settings.source_images:
            raise ValueError(
                f"{settings.method} needs clean images like those the model was trained on:"
                " give --source-images DIR, with a folder for each class"
            )
        self.settings = settings
        self.dataset = data.load(
            "folder", settings.source_images, classes=settings.classes, size=size
        )
        (domain,), (segment,) = (
            self.dataset.domains,
            data.plan(self.dataset, "reset", seed=settings.seed),
        )
        if self.dataset.labelled and set(self.dataset.classes) & set(classes):
            label = {name: i for i, name in enumerate(classes)}  # ImageNet-R keeps only some
            domain.labels = np.array([label.get(c, -1) for c in self.dataset.classes])[
                domain.labels
            ]
            segment.index = segment.index[domain.labels[segment.index] >= 0]
        self.segment = replace(segment, domain=np.zeros_like(segment.index))

    def __len__(self) -> int:
        return -(-len(self.segment) // (self.settings.batch_size or 1))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for batch in data.stream(self.dataset, [self.segment], self.settings.batch_size or 1):
            yield batch.images.to(self.settings.device), batch.labels.to(self.settings.device)


def prepare(settings: Settings) -> Experiment:
    """Everything that can be refused without a model is refused before one is loaded."""
    methods.check(settings)
    settings = with_defaults(settings)
    entry, _ = methods.parse(settings.method)
    size = input_size(settings)
    dataset = load_data(settings, size)
    options: Any = {"limit": settings.limit, "keep_order": settings.order is not None}
    segments = data.plan(dataset, settings.protocol, seed=settings.seed, **options)
    if settings.dataset == "demo" and settings.protocol != "label-shift":
        segments[0].index.sort()  # the photos take turns: shuffled, a few updates are mostly luck
    source = SourceImages(settings, dataset.classes, size) if entry.takes("source") else None

    loaded = {}
    for role in methods.roles(settings):
        if settings.dataset == "demo":
            model, settings = demo.load_model(settings, role)
        else:
            model = models.load(getattr(settings, role), getattr(settings, f"{role}_weights"))
        loaded[role] = fitted(model, getattr(settings, role), dataset, settings)
    experiment = Experiment(settings, dataset, segments, loaded["base"], loaded.get("ref"), source)
    rates: Any = {"lr": None, "ref_lr": None}  # one that nothing uses is not recorded
    if entry.takes("optimizer"):
        lr = methods.default_lr(settings, str(settings.base))
        if settings.dataset == "demo" and not entry.baseline:
            lr = demo.learning_rate(lr, experiment.weights()["base"])
        rates["lr"] = lr if settings.lr is None else settings.lr
    if "ref" in loaded and settings.ref_mode == "adapt":
        ref_lr = methods.default_lr(settings, settings.ref)
        rates["ref_lr"] = ref_lr if settings.ref_lr is None else settings.ref_lr
    return replace(experiment, settings=replace(settings, **rates))


def input_size(settings: Settings) -> int:
    """The side of the stream's images, which every model of the run must accept."""
    size = 32 if settings.dataset == "cifar100-c" else models.image_size(str(settings.base))
    for role in methods.roles(settings):
        name = getattr(settings, role)
        if (wanted := models.image_size(name)) != size and models.config(name)["fixed_input_size"]:
            remedy = "another --base" if role == "base" else f"another --ref, {ALONE}"
            raise ValueError(f"{name} takes images of {wanted} pixels, not {size}: choose {remedy}")
    return size


def doubts(experiment: Experiment, method: Any) -> Iterator[str]:
    """Settings that are allowed, but seldom meant."""
    settings, layers = experiment.settings, experiment.base.modules()
    alone = settings.batch_size == 1 and not settings.adapt_batch
    if alone and any(hasattr(layer, "source_mean") for layer in layers):
        yield "one image's BatchNorm statistics ruin accuracy: try --adapt-batch 64"
    classes = experiment.base.num_classes
    if getattr(getattr(method, "host", method), "d_margin", 1) < (least := classes**-0.5):
        yield f"with {classes} classes few samples will pass: --set d_margin above {least:.2f}"


def with_defaults(settings: Settings) -> Settings:
    device = machine.choose_device(settings.device)
    precision = machine.choose_precision(settings.precision, device)
    settings = replace(settings, device=str(device), precision=precision)
    usual_batch = demo.shape(settings)[0] if settings.dataset == "demo" else 64
    live = settings.fps or settings.adapt_batch or not methods.parse(settings.method)[0].baseline
    return replace(
        settings,
        base=settings.base or ("resnext29" if settings.dataset == "cifar100-c" else "resnet50"),
        batch_size=settings.batch_size or usual_batch,
        delay=0 if settings.delay is None and not live else settings.delay,
        workers=machine.choose_workers(device) if settings.workers is None else settings.workers,
    )


def load_data(settings: Settings, size: int) -> data.Dataset:
    kind, names = settings.dataset, settings.corruption
    if kind == "demo":
        return demo.dataset(settings, size)
    if not settings.data_root:
        raise ValueError(f"--dataset {kind} needs --data-root DIR")
    order = settings.order
    if settings.protocol == "cross-domain" and len(names) == 1:  # adapt on it, evaluate the rest
        others = [name for name in data.corruption_names(kind, order) if name != names[0]]
        names, order = names + others, None
    files: Any = {"subset": settings.subset, "classes": settings.classes, "size": size}
    if kind != "folder":
        files |= {"corruptions": names, "severity": settings.severity, "order": order}
    dataset = data.load(kind, settings.data_root, **files)
    if kind == "folder" and (names or order is not None):
        names = data.corruption_names(kind, order, names)
        return corruptions.generate(dataset, names, settings.severity, settings.seed)
    return dataset


def fitted(model: Any, name: str, dataset: data.Dataset, settings: Settings) -> Any:
    """The model on its device, with one logit for each of the data set's classes."""
    if dataset.keep_logits and model.num_classes == 1000:
        models.keep_classes(model, dataset.keep_logits)
    if dataset.classes and model.num_classes != len(dataset.classes):
        raise ValueError(
            f"{name} predicts {model.num_classes} classes, but the data has {len(dataset.classes)}"
            f" ({dataset.classes[0]!r} to {dataset.classes[-1]!r}): give matching weights with"
            " --base-weights and --ref-weights, or all of the model's class names with --classes"
            + (f", {ALONE}" if name != settings.base else "")
        )
    normalize = not settings.no_normalize or name == "resnext29"  # that one always did it itself
    return models.deploy(
        model, torch.device(settings.device), settings.precision, normalize=normalize
    )
