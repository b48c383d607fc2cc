"""Wrote the files beside it, with commit bd8b93f on the path:

PYTHONPATH=RELEASED_CHECKOUT:tests python -P -m release.record /srv/example
"""

import inspect
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import timm
import torch
import trees

from release import interface, methods
from trta_bench import preset
from trta_bench.methods import METHODS
from trta_bench.settings import Settings

HERE = Path(__file__).resolve().parent
FILES = ["tent", "eta", "sar", "come", "cema", "augr", "lpr_fim", "trta_runner", "data"]
FILES += ["trta_bench.data"]
FILES += [entry.module.__name__ for entry in METHODS.values() if entry.baseline]
ENTRY_POINTS = {
    "checkpoints": "read", "cli": "main parser", "corruptions": "generate", "demo": "",
    "evaluate": "run", "experiment": "", "machine": "keep_freed_memory", "methods": "METHODS",
    "metrics": "percentiles", "models": "build load deploy", "plots": "choose save",
    "preset": "load names", "report": "main", "resnext": "ResNeXt29", "results": "read write",
    "run": "main", "runs": "expand", "settings": "Settings", "slurm": "run", "speed": "main",
    "summary": "collect", "sweep": "main", "tables": "build markdown latex spreadsheet",
    "timing": "",
}  # fmt: skip


def offered(name, value):
    """The arguments of a function, or of a class and each public member that the project wrote."""
    found = {name: interface.arguments(value) if callable(value) else None}
    for cls in getattr(value, "__mro__", ()):
        if cls.__module__ in FILES:
            for key in vars(cls):
                member = getattr(value, key, None)
                if inspect.isfunction(member) and key[0] != "_":
                    found[f"{name}.{key}"] = interface.arguments(member)
                elif isinstance(member, property) and key[0] != "_":
                    found[f"{name}.{key}"] = None
    return found


def record_interface():
    names = {f"trta_bench.{module}": text.split() for module, text in ENTRY_POINTS.items()}
    names |= {f: import_module(f.replace("trta_bench.data", "data")).__all__ for f in FILES}
    modules = {module: {} for module in names}
    for module, found in modules.items():
        for name in names[module]:
            found |= offered(name, getattr(import_module(module), name))
    promised = {
        "modules": modules,
        "flags": interface.flags(),
        "defaults": asdict(Settings()),
        "methods": list(METHODS),
        "presets": preset.names(),
    }
    (HERE / "interface.json").write_text(json.dumps(promised, indent=1) + "\n")


def record_results(folder):
    """Returns the weights, whose values repeat so that they compress."""
    trees.cifar100_c(folder / "data")
    state = timm.create_model("test_resnet", num_classes=100).state_dict()
    for tensor in state.values():
        if tensor.ndim > 1:
            tensor.view(-1).copy_((torch.arange(tensor.numel()) % 61).sin() / 8)
    torch.save(state, folder / "weights.pt")
    shutil.copy(HERE / "mine.toml", folder)
    run = "--dataset cifar100-c --data-root data --corruption fog snow --base test_resnet"
    run += " --base-weights weights.pt --batch-size 4 --delay 1 --device cpu --precision fp32"
    for line in (
        f"run --method tent {run} --workers 0 --out result.json",
        f"sweep mine.toml --data-root {folder / 'data'} --out sweep",
    ):
        subprocess.run([sys.executable, "-m", "trta_bench", *line.split()], cwd=folder, check=True)
    shutil.copy(folder / "result.json", HERE)
    shutil.copytree(folder / "sweep", HERE / "sweep")
    return (folder / "weights.pt").read_bytes()


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(Path(preset.__file__).parents[1])
    record_interface()
    files, logits = {}, {}
    for name, build in methods.METHODS.items():
        method = build()
        for x in methods.BEFORE:
            method(x)
        files[f"{name}.pt"] = saved(method.state_dict())
        logits[name] = methods.continued(method)
    files |= {"logits.pt": saved(logits), "weights.pt": record_results(Path(sys.argv[1]))}
    with tarfile.open(HERE / "checkpoints.tar.xz", "w:xz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
