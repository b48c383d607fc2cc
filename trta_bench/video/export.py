"""Steady as one ONNX file: a frame and a state go in, and logits and the next state come out.

It uses PyTorch's tracing exporter. The one built on torch.export takes minutes over Steady's
thousands of small operations, and stops at the `if` in torchvision's Normalize.
"""

import io
import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import results

INPUTS, OUTPUTS = ["image", "state"], ["logits", "next_state"]
TOLERANCE = 1e-3  # of the largest logit, in the check before the file is written
READS = (
    Tensor.__bool__,
    Tensor.__int__,
    Tensor.__float__,
    Tensor.item,
    Tensor.tolist,
    Tensor.numpy,
)


def write(steady: Any, frame: Tensor, path: Path) -> None:
    """For frames of this one's size. It is used to check the export, and is not in the file."""
    step, frame = Step(steady), frame.cpu()
    zeros = torch.zeros(frame.shape), torch.zeros(sum(step.sizes))
    with torch.no_grad(), RefuseBranches(zeros):
        step(*zeros)
    content = to_onnx(step, zeros)
    check(content, step.steady, frame)
    with results.replacing(path) as file:
        file.buffer.write(content)


class Step(nn.Module):
    """One call of Steady, with all that it remembers in a vector."""

    def __init__(self, steady: Any) -> None:
        super().__init__()
        self.steady = deepcopy(steady).cpu()
        self.steady.skip_work = False
        self.shapes = {name: tensor.shape for name, tensor in self.steady.state().items()}
        self.sizes = [shape.numel() for shape in self.shapes.values()]

    def forward(self, image: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        parts = zip(self.shapes.items(), state.split(self.sizes), strict=True)
        self.steady.restore({name: part.view(shape) for (name, shape), part in parts})
        logits = self.steady(image)
        return logits, torch.cat([tensor.flatten() for tensor in self.steady.state().values()])


class RefuseBranches(TorchFunctionMode):
    """A trace would silently keep, for every frame, the branch that its example took."""

    def __init__(self, inputs: tuple[Tensor, ...]) -> None:
        super().__init__()
        self.varying = {id(tensor): tensor for tensor in inputs}  # kept, so no id is used again

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(id(value) in self.varying for value in tree_leaves((args, kwargs))):
            if func in READS:
                raise ValueError(
                    "the network reads a frame's values in Python (an `if` or `.item()`),"
                    " which ONNX cannot hold: leave out --export"
                )
            self.varying |= {id(t): t for t in tree_leaves(result) if isinstance(t, Tensor)}
        return result


class Traceable(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Tensor) -> Any:
        with Rewrite([*self.parameters(), *self.buffers()]):
            return self.module(*inputs)


class Rewrite(TorchFunctionMode):
    """Runs the operations that the exporter lacks in a form that it has."""

    def __init__(self, stored: list[Tensor]) -> None:
        super().__init__()
        self.values = {id(tensor): tensor for tensor in stored}  # what each would hold by now

    def current(self, tensor: Tensor) -> Tensor:
        return self.values.get(id(tensor), tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and id(args[0]) in self.values:  # a graph cannot write its weights
            self.values[id(args[0])] = self.current(args[1])
            return args[0]
        args, kwargs = tree_map_only(Tensor, self.current, (args, kwargs or {}))
        if func is nn.functional.adaptive_avg_pool2d:
            return adaptive_average(*args, **kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, torch.Size):  # the tracer makes tensors of sizes, but ours are fixed
            return torch.Size([int(side) for side in result])
        return int(result) if func in (Tensor.size, Tensor.numel) else result


def adaptive_average(x: Tensor, output_size: Any) -> Tensor:
    """As two matrix products, since ONNX pools only to sizes that divide the input's."""
    wanted = output_size if isinstance(output_size, tuple | list) else [output_size] * 2
    before = [int(side) for side in x.shape[-2:]]
    after = [int(new or old) for new, old in zip(wanted, before, strict=True)]
    if after == [1, 1]:
        return x.mean((-2, -1), keepdim=True)
    rows, columns = map(averaging_matrix, before, after)
    return rows.T @ x @ columns


def averaging_matrix(before: int, after: int) -> Tensor:
    matrix = np.zeros((before, after), np.float32)
    for cell in range(after):
        start, end = cell * before // after, -(-(cell + 1) * before // after)
        matrix[start:end, cell] = 1 / (end - start)
    return torch.from_numpy(matrix)


def to_onnx(module: nn.Module, example: tuple[Tensor, ...]) -> bytes:
    file: Any = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                Traceable(module).eval(),
                example,
                file,
                input_names=INPUTS[: len(example)],
                output_names=OUTPUTS[: len(example)],
                dynamo=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"ONNX cannot hold this network ({cause}): leave out --export") from None
    return file.getvalue()


def check(content: bytes, steady: Any, frame: Tensor) -> None:
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    state = np.zeros(session.get_inputs()[1].shape, np.float32)
    steady.reset()
    for image in frame, frame.flip(-1), frame / 2:
        logits, state = session.run(None, {"image": image.numpy(), "state": state})
        expected = steady(image).numpy()
        error = np.abs(logits - expected).max()
        if not error <= TOLERANCE * max(np.abs(expected).max(), 1):
            raise ValueError(
                f"in ONNX Runtime the logits differ by {error:.3g}: leave out --export"
            )
