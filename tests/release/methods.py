"""Every released method, built with the settings that it was released with."""

from functools import partial

import torch
from golden import fixture
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import augr
import cema
import come
import eta
import lens
import lpr_fim
import sar
import tent
from trta_bench.baselines import bn_adapt, cotta, foa, lame, rmt, roid, rotta, t3a, tea, tribe

BATCHES = [x[:16] for x in fixture.batches(0, 6)]
BEFORE, AFTER = BATCHES[:3], BATCHES[3:]  # the checkpoint
SOURCE = [(x[:4], torch.arange(4)) for x in fixture.batches(1, 3)]
RELEASED = {"min_batch": 1}
HOSTS = {tent: tent.Tent, eta: eta.ETA, sar: sar.SAR, come: come.COME, lpr_fim: lpr_fim.LPR}


def net(seed=0, classes=1000):
    model = fixture.resnet(seed)
    model.fc.weight.data = model.fc.weight.data[:classes].clone()
    model.fc.bias.data = model.fc.bias.data[:classes].clone()
    model.fc.out_features = classes
    return model


def prepared(module, seed=0, classes=1000):
    model = module.configure_model(net(seed, classes), **{} if module is rotta else RELEASED)
    sgd = partial(sar.SAM, base_optimizer=torch.optim.SGD) if module is sar else torch.optim.SGD
    return model, sgd(module.collect_params(model)[0], lr=0.002, momentum=0.9)


def host(module, seed=0, **options):
    return HOSTS[module](*prepared(module, seed), **options)


def plugged(plugin, module):
    return plugin(host(module), host(module, 100))


def small_cema():
    small = {"upload_size": 4, "capacity": 20, "replay_start": 16, "d_margin": 0.4}
    return cema.CEMA(*prepared(cema), *prepared(cema, 100), **small)


def baseline(module, name, *source, **options):
    return getattr(module, name)(*prepared(module, classes=20), *source, **options)


METHODS = {
    **{module.__name__: partial(host, module) for module in HOSTS},
    **{f"{module.__name__}+kd": partial(plugged, augr.KD, module) for module in HOSTS},
    **{f"{module.__name__}+augr": partial(plugged, augr.Plugin, module) for module in HOSTS},
    "lpr_fim-released": partial(host, lpr_fim, variant="released"),
    "cema": small_cema,
    "cema+augr": lambda: augr.Plugin(small_cema()),
    "augr": lambda: augr.AUGR(*prepared(augr), *prepared(augr, 100)),
    "augr-frozen": lambda: augr.AUGR(*prepared(augr), net(100)),
    "augr-history": lambda: augr.AUGR(*prepared(augr), "history", refresh=2),
    "tent+augr-frozen": lambda: augr.Plugin(host(tent), net(100)),
    "bn_adapt": lambda: bn_adapt.BNAdapt(bn_adapt.configure_model(net(classes=20))),
    "cotta": partial(
        baseline, cotta, "CoTTA", confidence_threshold=1.0, views=2, teacher_momentum=0.8
    ),
    "rotta": partial(baseline, rotta, "RoTTA", memory_size=6, update_every=4, teacher_momentum=0.7),
    "rmt": partial(
        baseline, rmt, "RMT", SOURCE, warmup_samples=8, projection=8, teacher_momentum=0.7
    ),
    "tribe": partial(baseline, tribe, "TRIBE", entropy_fraction=1.0),
    "tea": partial(baseline, tea, "TEA", langevin_steps=2, step_size=0.005, buffer_size=40),
    "lame": lambda: lame.LAME(lame.configure_model(net(classes=20), **RELEASED)),
    "t3a": lambda: t3a.T3A(t3a.configure_model(net(classes=20)), supports_per_class=3),
    "foa": lambda: foa.FOA(foa.configure_model(fixture.vit(0), **RELEASED), SOURCE, candidates=3),
}


def mixed(module, **options):
    """On a network with BatchNorm1d beside BatchNorm2d, which 0.1 left on source statistics."""
    model = net(classes=20)
    model.flatten = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(16))
    sizes = {} if module in (rotta, bn_adapt) else RELEASED
    module.configure_model(model, **sizes | options)
    if module is bn_adapt:
        return bn_adapt.BNAdapt(model)
    sgd = partial(sar.SAM, base_optimizer=torch.optim.SGD) if module is sar else torch.optim.SGD
    return MIXED[module](model, sgd(module.collect_params(model)[0], lr=0.002, momentum=0.9))


def frozen_lens(**options):
    model = net(classes=20)
    model.bn1 = FrozenBatchNorm2d(8)
    return lens.Lens(model, **RELEASED | options)


SMALL = {"upload_size": 4, "capacity": 0, "d_margin": 0.4}
MIXED = {
    tent: tent.Tent,
    lpr_fim: lpr_fim.LPR,
    cema: lambda *base: cema.CEMA(*base, net(100, classes=20), **SMALL),
    cotta: partial(cotta.CoTTA, confidence_threshold=0.0, affine_only=True),
    rotta: partial(rotta.RoTTA, memory_size=2, update_every=16),
    tribe: partial(tribe.TRIBE, entropy_fraction=1.0),
    bn_adapt: None,
}
MIXED_NAMES = {module.__name__.rpartition(".")[2]: module for module in MIXED}
LATER = {  # 46f040e also saved these
    "lens": lambda: lens.Lens(net(), **RELEASED),
    "lens-frozen": partial(frozen_lens, all_batchnorm=False),
    "roid": partial(baseline, roid, "ROID", batch_size=16),
    **{f"{n}-mixed": partial(mixed, m, all_batchnorm=False) for n, m in MIXED_NAMES.items()},
    **{f"{n}-all": partial(mixed, m, all_batchnorm=True) for n, m in MIXED_NAMES.items()},
}


def continued(method):
    """A few figures of each image's logits, for the batches after the checkpoint."""
    return torch.stack([torch.from_numpy(fixture.digest(method(x))) for x in AFTER])
