"""Data sets for test-time adaptation, and the orders in which their images arrive.

ImageNet-C, -R, -A, -K (Sketch), -3DCC, CIFAR10-C, CIFAR100-C or your own folder, in three steps:

    dataset = data.load("imagenet-c", "~/datasets", corruptions=["fog", "snow"], severity=5)
    segments = data.plan(dataset, "continual", seed=0)
    for batch in data.stream(dataset, segments, batch_size=64, workers=4):
        logits = method(batch.images)  # RGB in [0, 1]: the model normalizes its own input

Bad input raises ValueError or OSError with a one-line message. Needs torch, NumPy and Pillow, and
timm for its list of ImageNet classes.
"""

import math
import os
import random
import re
import signal
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, PLANAR_CONFIGURATION
from torch.utils.data import DataLoader

__all__ = [
    "CIFAR", "PROTOCOLS", "SOURCES", "ArrayDomain", "Batch", "Dataset", "Domain", "Segment",
    "corruption_names", "load", "plan", "stream", "wnids",
]  # fmt: skip

PathLike = str | os.PathLike[str]
MAX_PIXELS = 178_956_970  # Pillow's own limit on a file; here it also bounds the resized image
EXTENSIONS = (
    ".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm",
    ".avif", ".heic",
)  # fmt: skip
PROTOCOLS = ("reset", "continual", "mixed", "label-shift", "cross-domain", "correlated")
SOURCES = {  # where to download each data set, and the names its folder goes by (see `plain`)
    "imagenet-c": ("https://zenodo.org/record/2235448", ["imagenetc"]),
    "imagenet-r": ("https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar", ["imagenetr"]),
    "imagenet-a": ("https://people.eecs.berkeley.edu/~hendrycks/imagenet-a.tar", ["imageneta"]),
    "imagenet-k": (
        "https://github.com/HaohanWang/ImageNet-Sketch",
        ["imagenetsketch", "imagenetk", "sketch"],
    ),
    "imagenet-3dcc": ("https://github.com/EPFL-VILAB/3DCommonCorruptions", ["imagenet3dcc"]),
    "cifar10-c": ("https://zenodo.org/record/2535967", ["cifar10c"]),
    "cifar100-c": ("https://zenodo.org/record/3555552", ["cifar100c"]),
}
CIFAR = {"cifar10-c": 10, "cifar100-c": 100}  # classes
ARCHIVES = {  # ImageNet-C's tar files, in the standard order; "extra" is outside the benchmark
    "noise": ["gaussian_noise", "shot_noise", "impulse_noise"],
    "blur": ["defocus_blur", "glass_blur", "motion_blur", "zoom_blur"],
    "weather": ["snow", "frost", "fog", "brightness"],
    "digital": ["contrast", "elastic_transform", "pixelate", "jpeg_compression"],
    "extra": ["speckle_noise", "gaussian_blur", "spatter", "saturate"],
}
CORRUPTIONS = [name for names in ARCHIVES.values() for name in names]
CORRUPTIONS_3D = [
    "near_focus", "far_focus", "bit_error", "color_quant", "flash", "fog_3d", "h265_abr",
    "h265_crf", "iso_noise", "low_light", "xy_motion_blur", "z_motion_blur",
]  # fmt: skip
# LPR's six orders. Each hexadecimal digit is a position in one of the two lists above.
ORDERS = "57913b6a8c40de2 ad05642e3c1879b e168b93c0a42d75 d46792a58e01b3c 82eb64d735ac190 " \
    "5297136bacd840e"  # fmt: skip
ORDERS_3D = "46129b5087a3 b796a1358240 925b3a760184 b36097254a81 2064a139758b 8502ab763194"
# Hexadecimal: bit i is set if ImageNet class i is one of the data set's 200.
KEPT = {
    "imagenet-r": "10b000a826ba837900000800820808040010800201109020000819410800000000102000200000"
    "0000060000202022220016088804004804000000080000008811e0c20182285200608222500011e60a0936c488"
    "8cf0293b02302a984ca40d80080188880804180f08db001424020a1b4410908080008080a4c02b56",
    "imagenet-a": "1d301800b48a827010020812050180404804a08a8090a01c210419612841240100008001200094"
    "201004000f000c0042c0002008b2062120c80500140001114801406300206052130897200404100a000801c4d8"
    "aefc24888820000040000c00000080000000000000c1801430025a0b460090c0020484a048c2a840",
}


class Names(Sequence[str]):
    """File names in one array. Forked workers would gradually copy a list of Python strings."""

    def __init__(self, names: Iterable[str]) -> None:
        self.array = np.array([os.fsencode(name) for name in names], dtype=bytes)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, i: Any) -> Any:
        found = self.array[i]
        return [*map(os.fsdecode, found)] if isinstance(i, slice) else os.fsdecode(found)


class Domain:
    """The images of one distribution. `domain[i]` is uint8 (H, W, 3); label -1 means unknown."""

    severity: int | None = None  # of its corruption, if it has one

    def __init__(self, name: str, files: Iterable[str], labels: Any) -> None:
        self.name, self.files, self.labels = name, Names(files), np.array(labels, dtype=np.int64)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, i: int) -> np.ndarray:
        raise NotImplementedError


class ArrayDomain(Domain):
    """Images held in a uint8 array (N, H, W, 3). Without `files`, each is named by its row."""

    def __init__(
        self, name: str, images: np.ndarray, labels: Any, files: Iterable[str] | None = None
    ) -> None:
        super().__init__(name, map(str, range(len(images))) if files is None else files, labels)
        if images.dtype != np.uint8 or images.shape[3:] != (3,) or len(images) != len(self):
            found = f"{images.dtype} {images.shape}"
            raise ValueError(f"{name}: expected uint8 images ({len(self)}, H, W, 3), not {found}")
        self.images = images

    def __getitem__(self, i: int) -> np.ndarray:
        return self.images[i]


class CifarDomain(ArrayDomain):
    """One severity of a memory-mapped CIFAR-C file, which stacks all five, or the clean images."""

    def __init__(
        self, name: str, path: Path, labels: np.ndarray, severity: int, kind: str = "cifar100-c"
    ) -> None:
        images, self.arguments = map_array(path, kind), (name, path, labels, severity, kind)
        n, clean = len(labels) // 5, name == "clean"
        if images.shape != (shape := (n if clean else 5 * n, 32, 32, 3)) or len(labels) % 5:
            remedy = f"save the test set in the shape {shape}" if clean else download(kind)
            raise ValueError(f"{path} does not match labels.npy: {remedy}")
        rows = slice(n) if clean else slice((severity - 1) * n, severity * n)
        super().__init__(name, images[rows], labels[rows])
        self.severity = None if clean else severity

    def __reduce__(self) -> tuple[type, tuple]:
        return CifarDomain, self.arguments  # a spawned worker maps the file, and gets no copy


class FileDomain(Domain):
    """Image files below `root`, for the data set `kind`, decoded on demand to `size` x `size`."""

    def __init__(
        self, name: str, files: list[str], labels: list[int], root: Path, size: int, kind: str
    ) -> None:
        super().__init__(name, files, labels)
        self.root, self.size = root, size
        self.upright = kind == "folder"  # the benchmarks' published numbers ignore EXIF rotation
        cropped = kind in ("imagenet-c", "imagenet-3dcc") and name != "clean"  # by their makers
        self.short_side = size if cropped else size * 256 // 224

    def __getitem__(self, i: int) -> np.ndarray:
        path = os.path.join(self.root, self.files[i])
        try:
            # Given the path, Pillow maps a raw TIFF into memory, and scrambles one that is rotated.
            with open(path, "rb") as file, Image.open(file) as image:
                if self.upright:
                    ImageOps.exif_transpose(image, in_place=True)
                return np.asarray(fit(to_rgb(image), self.size, self.short_side))
        except Image.DecompressionBombError:
            limit = f"the limit of {MAX_PIXELS:,} pixels, as stored or once resized"
            raise ValueError(f"the image {path} is past {limit}: shrink or crop it") from None
        except Exception as error:  # Pillow's decoders raise many types
            cause = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
            raise ValueError(f"cannot read {path} ({cause}): replace or remove it") from None


@dataclass
class Dataset:
    domains: list[Domain]
    classes: list[str]  # names by label
    labelled: bool = True
    keep_logits: list[int] | None = None  # the columns of ImageNet's 1,000 that labels refer to
    ordered: bool = False  # the stored order is already fit for a stream: a subset's, or CIFAR's


@dataclass
class Segment:
    """A stretch of the stream that no batch straddles."""

    name: str
    domain: np.ndarray  # for each position: which of the data set's domains,
    index: np.ndarray  # and which of that domain's images
    reset: bool = False  # reset the method first
    adapt: bool = True  # if not, evaluate it frozen
    frames: int = 1  # of each scene, in a domain that holds video

    def __len__(self) -> int:
        return len(self.index)

    @property
    def scenes(self) -> np.ndarray:
        """For each position, a number that all frames of the same picture share."""
        return self.index // self.frames


class Batch(NamedTuple):
    images: torch.Tensor  # float32 (B, 3, H, W) in [0, 1]
    labels: torch.Tensor
    segment: int
    domain: np.ndarray
    index: np.ndarray  # type: ignore[assignment]


def load(
    name: str,
    root: PathLike,
    *,
    corruptions: Sequence[str] = (),
    severity: int = 5,
    order: int | None = None,
    subset: PathLike | None = None,
    classes: PathLike | None = None,
    size: int = 224,
) -> Dataset:
    """Index and check a data set, decoding nothing. `subset` and `classes` are text files."""
    require(name, [*SOURCES, "folder"], "data set")
    require(severity, range(1, 6), "severity")
    corrupted = name in ("imagenet-c", "imagenet-3dcc", *CIFAR)
    if not corrupted and (corruptions or order is not None):
        raise ValueError(f"{name} has no corruptions: leave out --corruption and --order")
    if classes is not None and name != "folder":
        raise ValueError(f"{name} has its own classes: --classes is for --dataset folder")
    if subset is not None and name in CIFAR:
        raise ValueError(f"{name} has no image files for --subset to list: use --limit")
    root = find_root(name, Path(root).expanduser().absolute())
    if corrupted:
        wanted = corruption_names(name, order, corruptions)
        folders = find_corruptions(name, root, wanted, severity)
    else:
        wanted = [root.name if name == "folder" else name]
        folders = {wanted[0]: root}
    if name in CIFAR:
        return load_cifar(name, root, [(c, folders[c]) for c in wanted], severity)

    keep = [i for i in range(1000) if int(KEPT[name], 16) >> i & 1] if name in KEPT else None
    listed = None if subset is None else read_list(subset)
    domains: dict[str, Domain] = {}
    for domain, folder in folders.items():
        files = [f for f in walk(folder) if name == "folder" or re.match(r"[nN]\d{8}/", f)]
        if not files:
            layout = "image files" if name == "folder" else "images in folders such as n01443537"
            raise ValueError(f"no {layout} in {folder}, {contents(folder)}: {download(name)}")
        if listed is not None:
            files = select(files, listed, f"{subset}", folder)
        if name == "folder":
            names, labels = label_folder(root, files, classes)
        else:
            names = [wnid for i, wnid in enumerate(wnids()) if keep is None or i in keep]
            labels = label_files(files, names, f"{name}'s classes: check --dataset", folder)
        domains[domain] = FileDomain(domain, files, labels, folder, size, name)
        if corrupted and domain != "clean":
            domains[domain].severity, sample = severity, folder / files[0]
    if corrupted and set(wanted) != {"clean"}:
        with suppress(OSError, Image.DecompressionBombError), Image.open(sample) as one:
            if one.size != (224, 224):
                message = f"{sample} is {one.width}x{one.height}, not the usual 224x224"
                warnings.warn(f"{message}: results may differ from published ones", stacklevel=2)
    return Dataset([domains[c] for c in wanted], names, labels[0] >= 0, keep, listed is not None)


def corruption_names(name: str, order: int | None = None, chosen: Sequence[str] = ()) -> list[str]:
    """The `chosen` corruptions, or else all standard ones; sorted by LPR's `order` if given."""
    known, orders = (
        (CORRUPTIONS_3D, ORDERS_3D) if name == "imagenet-3dcc" else (CORRUPTIONS, ORDERS)
    )
    known = known[:15] if name == "folder" else known
    for i, corruption in enumerate(chosen):
        require(corruption, [*known, "clean"], "corruption")
        if i and chosen[i - 1] == corruption != "clean":
            raise ValueError(f"the corruption {corruption} is named twice in a row: name it once")
    names = list(chosen or known[:15])
    if order is not None:
        require(order, range(6), "order")
        if "clean" in names or len(set(names)) < len(names):
            raise ValueError("LPR's orders have no place for clean or a repeat: leave out --order")
        ranking = [known[int(digit, 16)] for digit in orders.split()[order]] + known[15:]
        names.sort(key=ranking.index)
    return names


def plan(
    dataset: Dataset,
    protocol: str,
    *,
    seed: int = 0,
    limit: int | None = None,
    keep_order: bool = False,
    dirichlet: float | None = None,
) -> list[Segment]:
    """The order of the stream, with at most `limit` images a domain.

    With `keep_order`, images come in the order that `continual` gives them.
    """
    require(protocol, PROTOCOLS, "protocol")
    if limit is not None and limit < 1:
        raise ValueError(f"--limit must be at least 1, not {limit}")
    if dirichlet is not None and not (protocol == "correlated" and 0 < dirichlet < math.inf):
        raise ValueError("--dirichlet takes a number above 0, and only with --protocol correlated")
    if protocol in ("label-shift", "correlated") and not dataset.labelled:
        raise ValueError(f"{protocol} needs labels: put the images in one folder for each class")
    if protocol == "cross-domain" and len(dataset.domains) < 2:
        raise ValueError("cross-domain needs two or more domains: name them with --corruption")
    keep_order |= protocol == "continual"
    segments = []
    names = [domain.name for domain in dataset.domains]
    for number, domain in enumerate(dataset.domains):
        # Keyed by name, so a domain's order is the same alone as among others.
        key = b"" if keep_order else os.fsencode(domain.name)
        generator = np.random.RandomState([seed % 2**32, *key])
        if protocol == "label-shift":
            index = label_shift(domain.labels, seed)
        elif not dataset.labelled or (keep_order and dataset.ordered):
            index = np.arange(len(domain))
        else:
            index = generator.permutation(len(domain))
        if protocol == "correlated":
            index = index[class_runs(domain.labels[index], generator, limit, dirichlet)]
        index = index[:limit]
        reset = protocol in ("reset", "label-shift", "correlated")
        adapt = protocol != "cross-domain" or number == 0
        turn = names[: number + 1].count(domain.name)
        name = domain.name if turn == 1 else f"{domain.name} ({turn})"  # clean, fog, clean (2)
        segments.append(Segment(name, np.full(len(index), number), index, reset, adapt))
    if protocol != "mixed":
        return segments
    # Only the turns are drawn, and each domain keeps its order: video frames stay in sequence.
    turns = np.concatenate([segment.domain for segment in segments])
    np.random.RandomState(seed % 2**32).shuffle(turns)
    index = np.empty_like(turns)
    for number, segment in enumerate(segments):
        index[turns == number] = segment.index
    generated = any(name.startswith("generated ") for name in names)
    return [Segment("generated mixed" if generated else "mixed", turns, index)]


def class_runs(
    labels: np.ndarray, generator: np.random.RandomState, limit: int | None, dirichlet: float | None
) -> np.ndarray:
    """Up to `limit` positions in shuffled `labels`, sorted so that the classes arrive in runs."""
    _, rank = np.unique(labels, return_inverse=True)
    rank = generator.permutation(rank.max() + 1)[rank]  # the classes, in a random order
    # 500 images of 1,000 classes would form no runs, and those of the first class only one.
    limit = limit or len(labels)
    enough = int(np.bincount(rank).cumsum().searchsorted(limit)) + 1
    chosen = np.flatnonzero(rank < max(enough, min(10, math.isqrt(limit - 1) + 1)))[:limit]
    runs = [chosen[rank[chosen] == c] for c in np.unique(rank[chosen])]
    if dirichlet is None:
        return np.concatenate(runs)
    # Each class is dealt out over the stream's slots, and within a slot the classes take turns.
    slots = min(len(runs), 100)
    draw = np.random.default_rng(generator.randint(2**31))  # the older generator fails near 0
    cuts = draw.dirichlet([dirichlet] * slots, len(runs)).cumsum(1)[:, :-1]
    parts = [np.split(r, (c * len(r)).round().astype(int)) for r, c in zip(runs, cuts, strict=True)]
    return np.concatenate([parts[c][s] for s in range(slots) for c in draw.permutation(len(runs))])


def label_shift(labels: np.ndarray, seed: int, ratio: float = 500_000) -> np.ndarray:
    """SAR's imbalanced stream: each class in turn is `ratio` times as likely as any other."""
    _, counts = np.unique(labels, return_counts=True)
    n, shuffler = len(counts), random.Random(seed)
    for _ in range(7):  # SAR's published streams use the seventh shuffle,
        leaders = list(range(n))
        shuffler.shuffle(leaders)
    generator = np.random.RandomState(2022)  # and this generator whatever the seed
    block = 2 * (len(labels) // n)  # 100 for ImageNet-C
    odds = (np.where(np.arange(n) == leader, ratio, 1) for leader in leaders)
    drawn = np.concatenate([generator.choice(n, block, p=p / p.sum()) for p in odds])
    members = np.split(labels.argsort(kind="stable"), counts.cumsum()[:-1])
    index = np.empty_like(drawn)
    index[drawn.argsort(kind="stable")] = np.concatenate(
        list(map(generator.choice, members, np.bincount(drawn, minlength=n)))
    )
    return index


def stream(
    dataset: Dataset,
    segments: Sequence[Segment],
    batch_size: int = 64,
    *,
    workers: int = 0,
    pin_memory: bool = False,
) -> Iterator[Batch]:
    """The batches of all segments, in order. A bad image raises when its batch is reached."""
    reader: Any = Reader(dataset.domains, segments, batch_size)
    pin_memory = pin_memory and torch.cuda.is_available()
    loader = DataLoader(
        reader,
        batch_size=None,
        num_workers=workers,
        worker_init_fn=ignore_interrupts,
        generator=torch.Generator(),  # leaves the global one to the method
    )
    for k, pixels in enumerate(loader):
        if isinstance(pixels, str):
            raise ValueError(pixels)
        # Workers send bytes, a quarter the size of floats, and these go straight to pinned memory.
        images = torch.empty(pixels.shape, dtype=torch.float32, pin_memory=pin_memory)
        segment, domain, index = reader.locate(k)
        labels = [dataset.domains[d].labels[i] for d, i in zip(domain, index, strict=True)]
        yield Batch(images.copy_(pixels).div_(255), torch.tensor(labels), segment, domain, index)


class Reader:
    """Item k is the k-th batch as uint8 (B, 3, H, W), or the message of what went wrong."""

    def __init__(self, domains: list[Domain], segments: Sequence[Segment], size: int) -> None:
        if size < 1:
            raise ValueError(f"--batch-size must be at least 1, not {size}")
        self.domains, self.segments, self.size = domains, segments, size
        self.starts = np.cumsum([0] + [-(-len(segment) // size) for segment in segments])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def locate(self, k: int) -> tuple[int, np.ndarray, np.ndarray]:
        number = int(self.starts.searchsorted(k, side="right")) - 1
        segment, start = self.segments[number], (k - self.starts[number]) * self.size
        rows = slice(start, start + self.size)
        return number, segment.domain[rows], segment.index[rows]

    def __getitem__(self, k: int) -> torch.Tensor | str:
        _, domain, index = self.locate(k)
        try:
            images = [self.domains[d][i] for d, i in zip(domain, index, strict=True)]
        except ValueError as error:
            return str(error)  # if raised, DataLoader would add the worker's traceback to it
        pixels = np.empty((len(images), 3, *images[0].shape[:2]), np.uint8)
        return torch.from_numpy(np.stack([x.transpose(2, 0, 1) for x in images], out=pixels))


def ignore_interrupts(worker: int) -> None:
    """Ctrl-C reaches the whole process group; the main process alone should answer it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; use 8 or 16 bits")
    tiff = getattr(image, "tag_v2", {})
    bits = tiff.get(BITSPERSAMPLE, [16])[0]
    if bits > 8 and tiff.get(PLANAR_CONFIGURATION) == 2 and len(image.getbands()) > 1:
        raise ValueError("Pillow can misread 16-bit colour planes; save it as (H, W, 3)")
    if image.mode.startswith("I"):  # deep grey, which convert() would clip at 255
        values = np.asarray(image)
        if tiff and image.mode == "I":  # signed or 32-bit: an array's type, not a range in use
            if values.min() < 0 or values.max() > 65535:
                raise ValueError("its pixels lie outside 0 to 65,535; use 8 or 16 bits")
            bits = 8 if values.max() < 256 else 16
        grey = (values >> (bits - 8)).astype(np.uint8)
        image = Image.fromarray(~grey if tiff.get(PHOTOMETRIC_INTERPRETATION) == 0 else grey)
    image.info.pop("transparency", None)  # dropped anyway, and convert() would warn
    return image if image.mode == "RGB" else image.convert("RGB")


def fit(image: Image.Image, size: int, short_side: int) -> Image.Image:
    """Resize and centre crop, rounding as torchvision does, unless the size is right already."""
    if image.size == (size, size):
        return image
    width, height = (short_side * side // min(image.size) for side in image.size)
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
    left, top = round((width - size) / 2), round((height - size) / 2)
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    return image.crop((left, top, left + size, top + size))


def find_root(name: str, root: Path) -> Path:
    """The data set's own folder, given that or a parent."""
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder: {download(name)}")
    if name == "folder":
        return root.resolve()
    while inner := [p for p in entries(root) if plain(p.name) in SOURCES[name][1] and p.is_dir()]:
        root = inner[0]
    for other, (_, aliases) in SOURCES.items():
        if other != name and plain(root.name) in aliases:
            raise ValueError(f"{root} is named like {other}, not {name}: check --dataset")
    return root


def find_corruptions(name: str, root: Path, wanted: list[str], severity: int) -> dict[str, Path]:
    """Each wanted corruption's folder of that severity, or its CIFAR file."""
    known = {plain(c): c for c in (CORRUPTIONS_3D if name == "imagenet-3dcc" else CORRUPTIONS)}
    clean = child(root, "clean.npy" if name in CIFAR else "clean")  # which the user may add
    if "clean" in wanted and not clean.exists():
        what = "test set in its usual order" if name in CIFAR else "validation set's class folders"
        raise ValueError(f"{name} comes without clean images: save or link its {what} as {clean}")
    shifts = [c for c in wanted if c != "clean"]
    paths = entries(root)  # and, for archives unpacked into a folder each, one level down:
    paths += [q for p in paths if plain(p.name) in [*ARCHIVES, *known] for q in entries(p)]
    found: dict[str, dict[int, Path]] = {}
    for path in paths:
        if name in CIFAR:
            levels = dict.fromkeys(range(1, 6), path) if path.suffix.lower() == ".npy" else {}
        else:
            levels = {s: path / str(s) for s in range(1, 6) if os.path.isdir(path / str(s))}
        if levels and plain(path.stem) in known:
            found.setdefault(known[plain(path.stem)], {}).update(levels)
    if shifts and not found:
        example = f"{shifts[0]}.npy" if name in CIFAR else f"{shifts[0]}/{severity}"
        raise ValueError(f"no {example} in {root}, {contents(root)}: {download(name)}")
    if missing := [c for c in shifts if severity not in found.get(c, {})]:
        have = ", ".join(f"{c} ({' '.join(map(str, sorted(found[c])))})" for c in found)
        tars = [f"{tar}.tar" for tar, names in ARCHIVES.items() if set(names) & set(missing)]
        rest = ", ".join(tars) if name == "imagenet-c" else "the rest"
        raise ValueError(
            f"{root} lacks severity {severity} of {', '.join(missing)}. It has {have}: choose "
            f"with --corruption and --severity, or download {rest} from {SOURCES[name][0]}"
        )
    return {c: found[c][severity] if c in shifts else clean for c in wanted}


def load_cifar(name: str, root: Path, paths: list[tuple[str, Path]], severity: int) -> Dataset:
    labels = np.array(map_array(child(root, "labels.npy"), name))
    if name == "cifar100-c" and set(labels.flat) == set(range(10)):
        raise ValueError(f"{root} has 10 classes, like CIFAR-10-C: use --dataset cifar10-c")
    if labels.max(initial=0) >= CIFAR[name]:
        raise ValueError(f"{root} has labels up to {labels.max()}, unlike {name}: check --dataset")
    domains: list[Domain] = [CifarDomain(c, path, labels, severity, name) for c, path in paths]
    return Dataset(domains, [str(label) for label in range(CIFAR[name])], ordered=True)


def map_array(path: Path, name: str) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except (ValueError, FileNotFoundError):
        raise ValueError(f"{path} is missing or damaged: {download(name)}") from None


def label_folder(
    root: Path, files: list[str], classes: PathLike | None
) -> tuple[list[str], list[int]]:
    """Class names and labels for a user's own folder."""
    names = [] if classes is None else read_list(classes)
    used = sorted({file.partition("/")[0] for file in files if "/" in file})
    if not used:
        return names, [-1] * len(files)
    if loose := [file for file in files if "/" not in file]:
        raise ValueError(
            f"{root} has both loose images ({few(loose)}) and class folders ({few(used)}): "
            "move one kind away, or list the images to use with --subset"
        )
    if names:
        among = f"the lines of {classes} ({few(names)}): give each a line with its name alone"
        return names, label_files(files, names, among, root)
    remedy = "give the model's class names, in order, with --classes"
    if any(re.fullmatch(r"[nN]\d{8}", folder) for folder in used):
        return wnids(), label_files(files, wnids(), f"ImageNet's classes: {remedy}", root)
    names = [path.name for path in entries(root) if path.is_dir()]
    if empty := [name for name in names if name not in used and not any(walk(root / name))]:
        raise ValueError(f"{root} has folders without images ({few(empty)}): remove, or {remedy}")
    if len(names) == 1:
        inner = root / names[0]
        raise ValueError(f"{inner} is the only class folder: use it as --data-root, or {remedy}")
    numbers = [int(found[0]) for name in names if (found := re.search(r"\d+", name))]
    if len(numbers) == len(names) and numbers != sorted(numbers):  # ImageFolder puts 10 before 2
        low, high, last = min(numbers), max(numbers), len(names) - 1
        if by_number := all(map(str.isdecimal, names)):
            if sorted(numbers) != [*range(len(names))]:
                span = f"numbered {low} to {high}, not 0 to {last}"
                raise ValueError(f"the folders of {root} are {span}: {remedy}")
            names.sort(key=int)
        if high - low == last:
            how = "by number, unlike ImageFolder" if by_number else "as text, not by their numbers"
            message = f"sorting the folders of {root} {how}: if the model was not trained that way"
            warnings.warn(f"{message}, {remedy}", stacklevel=3)
    return names, label_files(files, names, f"its classes: {remedy}", root)


def label_files(files: list[str], names: list[str], among: str, root: Path) -> list[int]:
    """For each file, the position of its top folder in `names`."""
    tops = [file.partition("/")[0] for file in files]
    positions = match(sorted(set(tops)), names)
    if unknown := [top for top, found in positions.items() if not found]:
        raise ValueError(f"{root} has folders ({few(unknown)}) that are not among {among}")
    if twice := [top for top, found in positions.items() if len(found) > 1]:
        raise ValueError(f"the class list names {few(twice)} more than once: make names unique")
    return [positions[top][0] for top in tops]


def select(files: list[str], listed: list[str], source: str, root: Path) -> list[str]:
    """The files that a subset list names, in its order."""
    listed = [line.replace("\\", "/").removeprefix("./") for line in listed]
    positions = match(listed, files)
    if missing := [line for line in listed if len(positions[line]) != 1]:
        raise ValueError(
            f"{root} lacks {len(missing)} of the {len(listed)} images in {source} "
            f"({few(missing)}): each line must be a path within it, such as {files[0]}"
        )
    return [files[positions[line][0]] for line in listed]


def match(wanted: list[str], names: list[str]) -> dict[str, list[int]]:
    """Where each wanted name is in `names`: exactly, or else up to case and Unicode form."""
    positions: dict[str, list[int]] = {}
    for i, name in enumerate(names):
        positions.setdefault(fold(name), []).append(i)
    close = {name: positions.get(fold(name), []) for name in wanted}
    return {name: [i for i in close[name] if names[i] == name] or close[name] for name in wanted}


def read_list(path: PathLike) -> list[str]:
    """One name a line, less blank lines, comments and the quotes that spreadsheets add."""
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8, one name a line") from None
    unquoted = (re.sub(r'^"(.*)"$', r"\1", line.strip()).strip() for line in text.splitlines())
    if lines := [line for line in unquoted if line and not line.startswith("# ")]:
        return lines
    raise ValueError(f"{path} is empty: write one name a line")


def walk(folder: PathLike, prefix: str = "", parents: tuple[str, ...] = ()) -> Iterator[str]:
    """Relative names of the images below a folder: its own in natural order, the rest sorted."""
    real = os.path.realpath(folder)
    if real in parents:  # a link back up
        return
    found = [entry for entry in os.scandir(folder) if visible(entry.name)]
    images = [e.name for e in found if e.name.lower().endswith(EXTENSIONS) and not e.is_dir()]
    yield from (prefix + name for name in sorted(images, key=None if prefix else natural))
    for name in sorted(entry.name for entry in found if entry.is_dir()):
        yield from walk(os.path.join(folder, name), f"{prefix}{name}/", (*parents, real))


def wnids() -> list[str]:
    """ImageNet's 1,000 class folders, by label."""
    return list(imagenet_info().label_names())  # a copy, which the caller may change


@cache
def imagenet_info() -> Any:
    from timm.data import ImageNetInfo  # slow to import

    return ImageNetInfo("imagenet-1k")


def entries(folder: Path) -> list[Path]:
    return [folder / n for n in sorted(os.listdir(folder)) if visible(n)] if folder.is_dir() else []


def child(folder: Path, name: str) -> Path:
    return next((path for path in entries(folder) if path.name.lower() == name), folder / name)


def visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir", "lost+found")


def natural(name: str) -> tuple[list[Any], str]:
    """A sort key that puts frame2 before frame10."""
    parts = re.split(r"(\d+)", os.path.splitext(name)[0].casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def fold(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def plain(name: str) -> str:
    return re.sub("[-_ ]", "", name.lower())


def few(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if names[3:] else "")


def contents(folder: Path) -> str:
    return f"which holds {few([path.name for path in entries(folder)]) or 'nothing'}"


def download(name: str) -> str:
    source = f", or download and unpack {name} from {SOURCES[name][0]}" if name in SOURCES else ""
    return f"check --data-root{source}"


def require(value: Any, known: Sequence[Any], what: str) -> None:
    if value not in known:
        raise ValueError(f"unknown {what} {value!r}: choose from {', '.join(map(str, known))}")
