"""Every method on models and streams unlike the papers'."""

import warnings
from collections import OrderedDict
from copy import deepcopy

import pytest
import torch
from baseline_builders import BASELINES, build_rmt, labelled_source, prepare, shallow_vit
from builders import HOSTS, METHODS, host, leaves, prepared, same, small_cema, with_reference
from golden import fixture
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import augr
import cema
import come
import eta
import lpr_fim
import sar
import tent
from trta_bench.baselines import bn_adapt, cotta, rmt, roid, rotta, tea, tribe
from trta_runner import TRTA

pytestmark = pytest.mark.filterwarnings(
    "ignore:d_margin", "ignore:recovery", "ignore:.*weight_norm"
)
BATCHES = [x[:16] for x in fixture.batches(0, 4)]
X = BATCHES[0]
SOURCE = [(images, labels % 2) for images, labels in labelled_source()]
BUILD = {
    **{name: METHODS[name] for name in (*HOSTS, "eata", "augr-history")},
    **BASELINES,
    "cema": lambda model: small_cema(model, reference=twin(model)),
    "augr": lambda model: with_reference(augr, augr.AUGR, model, twin(model)),
    "tent+kd": lambda model: augr.KD(host("tent", model), "history"),
    "sar": lambda model: host("sar", model, reset_constant_em=0),  # there are few classes
    "sar+augr": lambda model: augr.Plugin(BUILD["sar"](model), "history"),
    "rmt": lambda model: build_rmt(model, SOURCE),
}
CONVOLUTIONAL = [name for name in BUILD if name != "foa"]
STATELESS = ("bn_adapt", "lame")
MODULES = [tent, eta, sar, come, cema, augr, lpr_fim, bn_adapt, cotta, rmt, rotta, tea, tribe]
SHAPES = {nn.BatchNorm1d: (8, 16), nn.BatchNorm3d: (8, 1, 4, 4), nn.SyncBatchNorm: (8, 4, 4)}


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def small(classes=10, kind=nn.BatchNorm2d, first=nn.Identity, head=lambda fc: fc, last=None):
    def build():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            layers = OrderedDict(
                first=first(3),
                conv=nn.Conv2d(3, 8, 3, 2, 1),
                pool=nn.AdaptiveAvgPool2d(4),
                shape=Then(lambda x: x.reshape(len(x), *SHAPES.get(kind, (8, 4, 4)))),
                bn=kind(8),
                flat=Then(lambda x: x.tanh().flatten(1)),
                fc=nn.Linear(128, classes),
            )
        layers["fc"].weight.data *= 12
        layers["fc"] = head(layers["fc"])
        model = nn.Sequential(layers | ({"last": Then(last)} if last else {}))
        model.rebuild = build
        return model.eval()

    return build()


def twin(model):
    return model.rebuild()


def network(name, classes=10, head=lambda fc: fc):
    if name != "foa":
        return small(classes, head=head)
    model, fc = shallow_vit(), nn.Linear(16, classes)
    fc.weight.data, fc.bias.data = model.head.weight.data[:classes], model.head.bias.data[:classes]
    model.head = head(fc)
    return model


def learns(method, batches=BATCHES[:3]):
    """Whether the method's network changes. Its predictions and its state must stay finite."""
    before = deepcopy(method.model.state_dict())
    assert all(method(x).isfinite().all() for x in batches)
    assert all(tensor.isfinite().all() for tensor in leaves(method.state_dict()))
    return not same(before, method.model.state_dict())


def messages(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("name", BUILD)
def test_computed_weights_predict_as_plain_ones(name):
    def pruned(fc):
        return prune.identity(fc, "weight")

    expected = BUILD[name](network(name)).model(X)
    for head in (nn.utils.weight_norm, pruned):
        method = BUILD[name](network(name, head=head))
        if name != "rmt":  # its warm-up trains a plain head, and leaves these alone
            assert_close(method.model(X), expected, rtol=0, atol=1e-4)
        assert learns(method, BATCHES[:1]) != (name in STATELESS)


NOISE = torch.rand(X.shape, generator=torch.Generator().manual_seed(0))
STARTS = {
    "black": 0 * X,
    "dark": 0.02 * NOISE,
    "fade": torch.linspace(0, 1, 16).view(-1, 1, 1, 1).expand_as(X),
    "frozen": X[:1].expand_as(X),
    "noise": NOISE,
    "mostly black": torch.cat([0 * X[2:], X[:2]]),
}


@pytest.mark.parametrize("start", STARTS)
def test_cema_outgrows_a_degenerate_start(start):
    method, undisturbed = BUILD["cema"](small()), BUILD["cema"](small())
    method(STARTS[start]), method(STARTS[start])
    for x in BATCHES[:2]:
        x = x.mean(3, keepdim=True).expand_as(x) * 3 - 1  # with coarse structure, as photos have
        assert torch.equal(method(x), undisturbed(x))


def test_cema_keeps_what_it_learned_through_a_later_blank():
    method = BUILD["cema"](small())
    for x in (X, 0 * X, BATCHES[1]):
        method(x)
    assert method.calls == 3


def test_the_runner_serves_cema_after_a_blank_start():
    method = BUILD["cema"](small())
    with TRTA(method, delay=1) as runner:
        served = [runner(x) for x in (0 * X, X, X)][-1]
    undisturbed = BUILD["cema"](small())
    undisturbed(X)
    assert torch.equal(served, undisturbed.model(X))


@pytest.mark.parametrize("name", ["cema", "rotta", "tea"])
def test_stored_images_survive_a_change_of_size(name):
    options = {"d_margin": 2.0, "e_margin": 9.0}
    method = small_cema(small(), reference=small(), **options) if name == "cema" else None
    method = method or BUILD[name](small())
    for x, size in zip(BATCHES, [(16, 16), (24, 20), (12, 12), (16, 16)], strict=True):
        assert learns(method, [nn.functional.interpolate(x[:7], size)])


HALF = {
    **{name: (module, cls, ()) for name, (module, cls) in HOSTS.items()},
    "augr": (augr, augr.AUGR, ("history",)),
    "cema": (cema, lambda *a: cema.CEMA(*a, small().half(), upload_size=2, e_margin=9.0), ()),
    "cotta": (cotta, cotta.CoTTA, ()),
    "rmt": (rmt, lambda *a: rmt.RMT(*a, [(x.half(), y) for x, y in SOURCE], warmup_samples=0), ()),
    "roid": (roid, roid.ROID, ()),
    "rotta": (rotta, lambda *a: rotta.RoTTA(*a, update_every=16), ()),
    "tea": (tea, lambda *a: tea.TEA(*a, langevin_steps=1, buffer_size=4), ()),
    "tribe": (tribe, tribe.TRIBE, ()),
}


@pytest.mark.skipif(torch.__version__ < "2.3", reason="no float16 convolutions on a CPU")
@pytest.mark.parametrize("name", HALF)
def test_float16_weights_learn_with_sgd_and_refuse_adam(name):
    def build(optimizer):
        module, cls, rest = HALF[name]
        if module is sar:
            model, sam = prepare(sar, small().half(), sar.SAM, base_optimizer=optimizer)
            return cls(model, sam)
        return cls(*prepare(module, small().half(), optimizer), *rest)

    assert learns(build(torch.optim.SGD), [x.half() for x in BATCHES[:2]])
    method = build(torch.optim.Adam)
    with pytest.raises(ValueError, match="float16: use SGD, or float32 weights"):
        method(X.half())
    assert all(p.isfinite().all() for p in method.parameters())


@pytest.mark.parametrize("name", BUILD)
def test_one_logit_is_learned_from_and_keeps_its_shape(name):
    method = BUILD[name](network(name, 1))
    assert learns(method, BATCHES[:2]) != (name in STATELESS)
    assert method(X).shape == method.model(X).shape == (16, 1)
    if name != "foa":
        flat = BUILD[name](small(1, last=lambda z: z[:, 0]))
        learns(flat, [*BATCHES[:2], X])
        assert flat.model(X).shape == (16,)
        assert_close(flat.model(X), method.model(X)[:, 0])


@pytest.mark.parametrize("name", sorted(set(CONVOLUTIONAL) - {"come", "lame", "t3a"}))
def test_one_logit_z_is_the_two_classes_0_and_z(name):
    one = BUILD[name](small(1))
    two = BUILD[name](small(1, last=lambda z: nn.functional.pad(z, (1, 0))))
    for x in BATCHES[:3]:
        assert_close(one(x), two(x)[:, 1:])
    assert name == "bn_adapt" or not torch.equal(one.model(X), BUILD[name](small(1)).model(X))


def test_come_makes_one_logit_more_confident_on_either_side():
    z = torch.tensor([-3.0, 3.0], requires_grad=True)
    (slope,) = torch.autograd.grad(come.opinion_entropy(z).sum(), z)
    assert slope[0] > 0.01 and slope[0].item() == pytest.approx(-slope[1].item())


def test_lame_corrects_one_logit_as_two_classes():
    two = BUILD["lame"](small(1, last=lambda z: nn.functional.pad(z, (1, 0))))
    assert_close(BUILD["lame"](small(1))(X), two(X).diff())


def test_t3a_starts_one_logit_with_a_prototype_on_either_side():
    model = small(1)
    expected = 2 * nn.functional.normalize(model.fc.weight.detach())
    assert_close(BUILD["t3a"](model).model.prototypes, expected)


OUTPUTS = {"a tuple": lambda z: (z, z), "a dict": lambda z: {"logits": z}}


@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_other_outputs_are_named(name):
    for found, last in OUTPUTS.items():
        with pytest.raises(ValueError, match=f"the model returned {found}.*\nclass Logits"):
            BUILD[name](small(last=last))(X)


def test_the_wrapper_in_the_message_works():
    model, names = small(last=OUTPUTS["a tuple"]), {"torch": torch}
    with pytest.raises(ValueError) as refusal:
        host("tent", model)(X)
    exec(str(refusal.value).split("\n", 1)[1], names)
    wrapped, plain = host("tent", names["Logits"](model)), host("tent", small())
    assert all(torch.equal(wrapped(x), plain(x)) for x in BATCHES)


@pytest.mark.parametrize("name", CONVOLUTIONAL)
def test_a_map_of_logits_is_learned_from_or_named(name):
    model = small(40, last=lambda z: z.view(-1, 10, 2, 2))
    if name in ("tent", "sar", "come", "lpr_fim", "tent+kd", "bn_adapt", "cotta", "tea"):
        method = BUILD[name](model)
        assert learns(method, [X]) != (name in STATELESS) and method(X).shape == (16, 10, 2, 2)
    else:
        with pytest.raises(ValueError, match=r"returned shape \(\d+, 10, 2, 2\).*\nclass Logits"):
            BUILD[name](model)(X)


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("name", sorted(set(CONVOLUTIONAL) - {"lame", "t3a"}))
def test_other_batchnorms_alone_adapt_as_batchnorm2d_does(name, kind):
    def build(kind):
        model = small(kind=kind)
        if name in ("cotta", "rmt", "lpr_fim"):  # these train them anyway, so must be asked
            {"cotta": cotta, "rmt": rmt, "lpr_fim": lpr_fim}[name].configure_model(model, True)
        return BUILD[name](model)

    method, expected = build(kind), build(nn.BatchNorm2d)
    for x in BATCHES[:2]:
        assert_close(method(x), expected(x), rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_other_batchnorms_beside_a_supported_layer_need_the_argument(module, kind):
    left, quiet, adapted = (small(kind=kind, first=nn.BatchNorm2d) for _ in range(3))
    (message,) = messages(lambda: module.configure_model(left))
    assert kind.__name__ in message and "all_batchnorm=True" in message
    assert not messages(lambda: module.configure_model(quiet, all_batchnorm=False))
    assert not messages(lambda: module.configure_model(adapted, all_batchnorm=True))
    assert "bn.running_mean" in left.state_dict() and type(left.bn) is kind
    assert hasattr(adapted.bn, "source_mean") or hasattr(adapted.bn, "estimate")
    if module is not bn_adapt:
        assert "bn.weight" in module.collect_params(adapted)[1] and adapted.bn.weight.requires_grad
    if module in (tent, eta, sar, come, cema, augr, rotta, tea, tribe):
        assert module.collect_params(left)[1] == ["first.weight", "first.bias"]


def test_all_batchnorm_gives_the_logits_of_train_mode_and_takes_a_single_row():
    model = nn.Sequential(small(first=nn.BatchNorm2d), nn.BatchNorm1d(10))
    expected = deepcopy(model).train()(X)
    method = host("tent", tent.configure_model(model, all_batchnorm=True))
    assert_close(method(X), expected)
    assert method(X[:1]).isfinite().all()


def test_a_models_own_attribute_is_not_taken_for_the_mark_of_an_adapted_layer():
    model = small()
    model.adapted = model.conv.adapted = False
    assert tent.collect_params(prepared(tent, model, 0.1)[0])[1] == ["bn.weight", "bn.bias"]


def confident():
    model = small()
    model.fc.weight.data *= 10
    return model


@pytest.mark.parametrize(
    ("build", "argument", "remedy"),
    [
        (lambda **options: host("sar", confident(), **options), "reset_constant_em", 0),
        (lambda **options: host("eta", confident(), **options), "d_margin", 0.4),
        (
            lambda d_margin=0.05: small_cema(confident(), reference=small(), d_margin=d_margin),
            "d_margin",
            0.4,
        ),
    ],
    ids=["sar", "eta", "cema"],
)
def test_defaults_that_stop_learning_on_few_classes_warn_once(build, argument, remedy):
    batches = [torch.cat(fixture.batches(0, 4))] * 4
    method, mended = build(), build(**{argument: remedy})
    (message,) = messages(lambda: [method(x) for x in batches])
    assert argument in message
    assert not messages(lambda: [mended(x) for x in batches[:3]]) and learns(mended, batches[:1])


@pytest.mark.parametrize("name", ["sar", "eta"])
def test_the_defaults_are_quiet_on_many_classes(name):
    method = host(name)
    assert not messages(lambda: [method(x) for x in BATCHES])
