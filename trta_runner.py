"""TRTA: keep predicting while a test-time adaptation method learns in the background.

"Test-Real-Time Adaptation against Sparse Knowledge Bottleneck" (anonymous), Algorithm 1. The
caller's thread is the server: it predicts every batch with a copy of the model. A second thread is
the adapter: when idle it takes the batch just served, makes one update, and publishes it whole.

    with trta_runner.TRTA(method) as runner:
        logits = runner(x)  # for each batch; it never waits for an update

Any method will do if `method.model(x)` is its prediction, `method(x)` makes one update, and an
update changes only that model's trainable parameters and buffers, whose shapes are fixed. Move the
model to its device first. Until the runner is closed, only read the method, and only in a pause.
"""

import atexit
import ctypes
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from copy import deepcopy
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple
from warnings import warn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

__all__ = ["TRTA", "Update"]

LOADED_LIBRARIES = ctypes.CDLL(None) if sys.platform == "linux" else None


class Update(NamedTuple):
    batch: int  # the call, from 0, whose batch it learned from (with adapt_batch, the last of them)
    served: int  # the first call that it served, or would serve


class TRTA(AbstractContextManager):
    """Serves `method.model`, and adapts it on as many batches as time allows.

    delay: None is live. With k >= 1 there is no clock: batches 0, k, 2k... are learned from, and
        each update serves from k batches later. With 0 a call is just `method(x)`.
    priority: with "server" the adapter starts no operation during a call. With "idle", live on a
        Linux CPU, a call also interrupts the one in progress, but so does all other work.
    adapt_batch: single frames gather into batches of this size, whose statistics BatchNorm serves.
    history: how many of the latest updates `schedule` keeps; None keeps all.
    """

    def __init__(
        self,
        method: Any,
        delay: int | None = None,
        priority: str = "shared",
        adapt_batch: int | None = None,
        history: int | None = 4096,
    ) -> None:
        self.method, self.delay, self.priority = method, delay, priority
        self.adapt_batch, self.history, self._closed = adapt_batch, history, False
        self.device = self._checked_device()
        self._serving = threading.RLock()  # keeps reset, close and other callers out of a call
        self._starting = threading.Lock()  # keeps an update from starting as a pause begins
        self._pauses: list[None] = []  # a counter that needs no lock
        self._job: Future[bool] | None = None  # the update that has not reached the server yet
        self._idle = threading.Event()  # set between calls
        self._gives_way = priority != "shared" and self.device.type != "mps"
        self._server_stream, self._adapter_stream = streams(self.device)
        self._begin()
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        work = map(do, iter(self._jobs.get, None))  # unlike a loop, it holds no finished job
        self._adapter = threading.Thread(None, deque, "trta-adapter", (work, 0), daemon=True)
        self._adapter.start()  # an executor would refuse work once the main thread has ended
        if priority == "idle" and delay is None and self.device.type == "cpu":
            with suppress(AttributeError, OSError):  # not Linux, or a sandbox: as with "server"
                thread: Any = self._adapter.native_id  # its OpenMP team will inherit the policy
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        self._stop, alive = weakref.finalize(self, self._jobs.put, None), weakref.ref(self)
        atexit.register(lambda: runner.close() if (runner := alive()) else None)

    def _begin(self) -> None:
        # The server reads the first copy and the adapter writes the second. They change places only
        # between batches and between updates, so no prediction can see half of an update.
        copy = partial(serving_copy, self.method.model, bool(self.adapt_batch))
        with visiting(self._server_stream):
            self._copies = [] if self.delay == 0 else [copy(), copy()]
        lend(self.method, self._adapter_stream)
        self._frames: dict[torch.Size, deque[Tensor]] = {}
        self._log: deque[tuple[int, ...]] = deque(maxlen=self.history)
        self.updates = self._calls = self._batches = self._due = 0

    def __call__(self, x: Tensor) -> Tensor:
        """The server. The caller may overwrite `x` afterwards. Raises what the adapter raised."""
        with self._serving:
            if self._closed:
                raise RuntimeError("this runner is closed")
            x = x.to(self.device)
            if self.delay == 0:
                return self._in_line(x)
            self._take_update(due=bool(self.delay) and self._batches >= self._due)
            with visiting(self._server_stream) as logits, torch.no_grad(), ExitStack() as after:
                after.callback(self._idle.set)
                self._idle.clear()
                logits.append(self._copies[0](x))
                self._calls += 1
                self._take_update()  # one that finished meanwhile leaves the adapter free for x
                self._offer(x)
                if self._job and self._gives_way and x.is_cpu:
                    step_aside()
            return logits[0]

    @torch.inference_mode(False)  # autograd cannot save an inference tensor
    def _offer(self, x: Tensor) -> None:
        """Hand a copy of the batch over, if the adapter is idle and it is this batch's turn."""
        with self._starting:
            n = self.adapt_batch
            if self._pauses or not (frames := gather(self._frames, x, n) if n else [x]):
                return
            if self._job is None and self._batches % (self.delay or 1) == 0:
                batch = list(frames) if n else [x.detach().clone()]
                hand(self._adapter_stream, *batch)
                update = partial(self._update, batch, self._calls - 1, callers_autocast(x.device))
                self._job, self._due = Future(), self._batches + (self.delay or 0)
                (do if x.is_mps else self._jobs.put)((self._job, update))
                frames.clear()
            elif self.delay:
                frames.clear()  # live, they keep sliding, so that the next update gets the latest
            self._batches += 1

    def _update(self, batch: list[Tensor], call: int, cast: Any) -> bool:
        """The adapter: one update, written into the spare copy unless nothing changed."""
        model, (serving, spare) = self.method.model, self._copies
        learn = getattr(self.method, "adapt_only", self.method)
        way = giving_way(self._idle, self._pauses) if self._gives_way else nullcontext()
        with finishing(self._adapter_stream), way:
            try:
                with measuring(model, serving, spare) if self.adapt_batch else nullcontext(), cast:
                    changed = learn(torch.cat(batch) if batch[1:] else batch[0]) is not False
                if changed:
                    assign(spare, model)
            except BaseException:  # undo it, or the next good update would publish what it left
                assign(model, serving)
                for optimizer in attributes(self.method, torch.optim.Optimizer):
                    optimizer.zero_grad()
                    optimizer.state.clear()
                raise
        self._log.append((call,))
        self.updates += 1
        return changed

    def _take_update(self, due: bool = False) -> None:
        """Serve a finished update (at a fixed delay, a due one) from now on, or raise its error."""
        if (job := self._job) and (due or job.done()):
            if job.exception():  # waits; Ctrl-C here must not lose track of the job
                self._job = None
                job.result()
            elif due or not self.delay:
                self._job, self._log[-1] = None, self._entry(*self._log[-1])
                self._copies = self._copies[::-1] if job.result() else self._copies

    def _in_line(self, x: Tensor) -> Tensor:
        with self._starting:
            paused = bool(self._pauses)
            logits = torch.no_grad()(self.method.model)(x) if paused else self.method(x)
            self._log += [] if paused else [(self._calls, self._calls + 1)]
            self.updates, self._calls = self.updates + (not paused), self._calls + 1
        return logits

    def _entry(self, batch: int, served: int = 0) -> Update:
        return Update(batch, served or max(self._calls, batch + (self.delay or 0)))

    @property
    def schedule(self) -> list[Update]:
        """The latest finished updates: with all of them, a live run replays without threads."""
        return [self._entry(*entry) for entry in list(self._log)]

    @contextmanager
    def _pause(self, patience: float | None = None) -> Iterator[Future[bool] | None]:
        self._pauses.append(None)
        try:
            with self._starting:
                job = self._job
            wait([job] if job else [], patience)
            yield job
        finally:
            hand(self._server_stream)  # the next update comes after a checkpoint has been read
            self._pauses.pop()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Finish the update in progress, or raise its error, then learn nothing. Calls go on."""
        with self._pause() as job:
            if job and job.exception():
                with self._serving:
                    self._take_update()
            yield

    def reset(self) -> None:
        """Method, serving copy, `updates` and `schedule` as new."""
        with self._pause(), self._serving, torch.inference_mode(False):
            try:
                self._take_update(due=True)
            finally:
                self.method.reset()
                self._begin()

    def close(self) -> None:
        """Finish the update in progress (after Ctrl-C, cancel it) and stop. Raises its error."""
        exiting = not threading.main_thread().is_alive()
        error = getattr(sys, "last_value", None) if exiting else sys.exc_info()[1]
        try:
            with self._pause(0.1 if isinstance(error, KeyboardInterrupt) else None) as job:
                if not job or job.done():
                    with self._serving:
                        self._closed = True
                        self._take_update(due=True)
        finally:
            self._stop()
            if self._job:  # a thread that is left inside torch would abort the process at exit
                thread = ctypes.c_ulong(self._adapter.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))
            self._closed, self._job, self._frames = True, None, {}
            self._adapter.join(0.5)

    def __exit__(self, *error: object) -> None:
        self.close()

    def _checked_device(self) -> torch.device:
        if not isinstance(model := getattr(self.method, "model", None), nn.Module):
            raise TypeError("the runner takes a method, with the predicting network as its .model")
        for name, low in ("delay", 0), ("adapt_batch", 2), ("history", 1):
            if (n := getattr(self, name)) is not None and (not hasattr(n, "__index__") or n < low):
                raise ValueError(f"{name} must be None or a whole number from {low}, not {n!r}")
        if self.priority not in ("shared", "server", "idle"):
            raise ValueError(f"priority must be 'shared', 'server' or 'idle': {self.priority!r}")
        if self.adapt_batch and self.delay == 0:
            raise ValueError("adapt_batch needs a delay other than 0")
        if self.delay != 0 and (reason := getattr(self.method, "inline_only", None)):
            raise ValueError(f"{type(self.method).__name__} only runs in line (delay 0): {reason}")
        if self.delay != 0 and any(vars(m).get("_compiled_call_impl") for m in model.modules()):
            warn("model.compile() is lost in serving: use torch.compile(model)", stacklevel=3)
        device = next(model.parameters(), torch.empty(0)).device
        if self.delay is None and device.type == "mps":
            raise ValueError("MPS can crash when two threads use it: give a fixed delay")
        return device


@torch.inference_mode(False)  # an inference tensor could not be written later
def serving_copy(model: nn.Module, fixed_statistics: bool) -> nn.Module:
    """A copy that shares the frozen weights and owns whatever an update may change."""
    shared: dict[int, Tensor] = {id(p): p for p in model.parameters() if not p.requires_grad}
    # deepcopy refuses the weights that weight_norm and its like compute at each pass.
    shared |= {id(t): t.detach() for t in attributes(model, Tensor) if t.grad_fn}
    copy = deepcopy(model, shared).requires_grad_(False)
    return copy.apply(fix_statistics) if fixed_statistics else copy


@torch.no_grad()
def assign(target: nn.Module, source: nn.Module) -> None:
    targets, sources = tensors(target), tensors(source)  # afresh: a method may rebind them
    for name in targets.keys() & sources.keys():
        if targets[name] is not sources[name]:
            targets[name].copy_(sources[name])


def tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def attributes(owner: Any, kind: type) -> list[Any]:
    parts = owner.modules() if isinstance(owner, nn.Module) else [owner]
    return [value for part in parts for value in vars(part).values() if isinstance(value, kind)]


def callers_autocast(device: torch.device) -> Any:
    """Autocast is per thread, so carry the caller's over. Its cache would outlive a step."""
    probe = torch.empty(0, 0, dtype=torch.float, device=device)
    enabled = (dtype := (probe @ probe).dtype) != torch.float
    return torch.autocast(device.type, dtype, cache_enabled=False) if enabled else nullcontext()


def do(job: tuple[Future[bool], Any]) -> None:
    try:
        job[0].set_result(job[1]())
    except BaseException as error:
        job[0].set_exception(error)


# Frames (adapt_batch): gather them, and serve with the statistics of the last update.


def gather(sizes: dict[torch.Size, deque[Tensor]], x: Tensor, count: int) -> Any:
    """Keep the latest frames of each of four sizes, and return x's once they fill a batch."""
    frames = sizes[x.shape[1:]] = sizes.pop(x.shape[1:], deque(maxlen=int(count)))
    frames.extend(x.detach()[-count:, None].clone())
    if len(sizes) > 4 and sizes.pop(next(iter(sizes))):
        warn("frames of more than four sizes are not all learned from: resize them", stacklevel=1)
    return frames if len(frames) == count else []


def fix_statistics(layer: Any) -> None:
    """If the layer would use a batch's statistics, make it use its `served` ones instead."""
    kept = "source" if hasattr(layer, "source_mean") else "running"
    batchnorm = isinstance(layer, nn.modules.batchnorm._BatchNorm)
    if batchnorm and (layer.training or layer.running_mean is None or kept == "source"):
        source = {f"running_{k}": getattr(layer, f"{kept}_{k}") for k in ("mean", "var")}
        del layer.running_mean, layer.running_var
        layer.served = deepcopy(source)
        layer.eval().register_forward_pre_hook(lambda it, _: it.__dict__.update(it.served))


@contextmanager
def measuring(model: nn.Module, serving: nn.Module, spare: nn.Module) -> Iterator[None]:
    """Give the spare the statistics that the model's layers first meet, if all are finite."""
    layers: Any = [n for n, layer in spare.named_modules() if "served" in vars(layer)]
    found: dict[str, Any] = {}

    def measure(name: str, layer: Any, inputs: tuple[Tensor]) -> None:
        if name not in found:
            x, dtype = inputs[0].detach(), layer.weight.dtype if layer.affine else torch.float
            mean, var = x.new_zeros(2, x.shape[1], dtype=torch.promote_types(x.dtype, dtype))
            nn.functional.batch_norm(x, mean, var, training=True, momentum=1.0)
            biased = var * (1 - x.shape[1] / x.numel())  # as in that pass
            found[name] = {"running_mean": mean, "running_var": biased}

    with ExitStack() as hooks:
        for name in layers:
            layer = model.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(partial(measure, name)))
        yield
    found = found if found and torch.cat(tree_flatten(found)[0]).isfinite().all() else {}
    for name in layers:
        spare.get_submodule(name).served = found.get(name, serving.get_submodule(name).served)


# Giving way (priority="server" or "idle"): the adapter gets only the time between calls.


@contextmanager
def giving_way(idle: threading.Event, pauses: list[None]) -> Iterator[None]:
    """Wait before each of this thread's operations. Backward does as it fetches saved tensors."""

    def give(value: Any) -> Any:
        if not (idle.is_set() or pauses):  # a pause must not wait for idle time
            step_aside()
            idle.wait()
            time.sleep(0.0005)  # or this thread could displace the server as that returns
        return value

    class Forward(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return give(func)(*args, **(kwargs or {}))

    with Forward(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, give):
        yield
    step_aside()


def step_aside() -> None:
    """Dismiss this thread's OpenMP team. Even idle, it makes the other sleep instead of spin."""
    getattr(LOADED_LIBRARIES, "omp_pause_resource_all", int)(1)  # 1: the next operation remakes it


# CUDA: a stream for each thread, and the waits between them. Elsewhere each stream is None.


def streams(device: torch.device) -> list[Any]:
    return [torch.cuda.Stream(device, rank) if device.type == "cuda" else None for rank in (-1, 0)]


def lend(method: Any, stream: Any) -> None:
    """An update may free any of the method's tensors while its kernels still read it."""
    owner = method if isinstance(method, nn.Module) else method.model
    state = stream and [tensors(owner), attributes(method, Tensor), dict(owner.state_dict())]
    for value in tree_flatten(state)[0]:
        if getattr(value, "is_cuda", False):
            value.record_stream(stream)


def hand(stream: Any, *values: Tensor) -> None:
    """The stream waits for the current one, and the values' memory is not reused under it."""
    if stream:
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        for value in values:
            value.record_stream(stream)


@contextmanager
def visiting(stream: Any) -> Iterator[list[Tensor]]:
    """Work on the stream, after the caller's work so far. Then hand back what is in the list."""
    caller, outputs = stream and torch.cuda.current_stream(stream.device), list[Tensor]()
    hand(stream)
    with torch.cuda.stream(stream) if stream else nullcontext():
        try:
            yield outputs
        finally:
            hand(caller, *outputs)


@contextmanager
def finishing(stream: Any) -> Iterator[None]:
    """Work on the stream, then wait for the GPU. A blocking event does so without spinning."""
    with torch.cuda.stream(stream) if stream else nullcontext():
        try:
            yield
        finally:
            if stream:
                stream.record_event(torch.cuda.Event(blocking=True)).synchronize()


if __name__ == "__main__":
    from trta_bench.cli import main

    main(["run", *sys.argv[1:]])
