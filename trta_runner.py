"""TRTA: keep predicting while a test-time adaptation method learns in the background.

"Test-Real-Time Adaptation against Sparse Knowledge Bottleneck" (anonymous), Algorithm 1.

The caller's thread is the server: it predicts every batch with a copy of the model. A second thread
is the adapter: whenever it is idle it takes the batch just served, makes one update, and publishes
the result whole. On a GPU each has its own CUDA stream.

    with trta_runner.TRTA(method) as runner:
        for x in stream:
            logits = runner(x)  # never waits for an update

Any method will do if `method.model(x)` is its prediction, `method(x)` makes one update, and an
update changes only that model's trainable parameters and buffers, whose shapes are fixed. Move the
model to its device first, read the method only while the runner is paused, and change it only
before the runner is made or after it is closed.
"""

import ctypes
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

__all__ = ["TRTA", "Update"]

LOADED_LIBRARIES = ctypes.CDLL(None) if sys.platform == "linux" else None
PAUSE_OPENMP = getattr(LOADED_LIBRARIES, "omp_pause_resource_all", None)
Statistics = dict[str, tuple[Tensor, Tensor]]  # a BatchNorm layer's name -> mean, variance


class Update(NamedTuple):
    """Calls count from 0. An update that the stream did not outlast has `served` past its end."""

    batch: int  # the call whose batch it learned from (with adapt_batch, the last of those calls)
    served: int  # the first call that it served


class Job(NamedTuple):
    future: Future[None]
    number: int  # of updates before it
    call: int
    due: int  # at a fixed delay, the batch count from which it must serve


class TRTA:
    """Serves `method.model`, and adapts it on as many batches as time allows.

    delay: None is live. With k >= 1 there is no clock: batches 0, k, 2k... are learned from, and
        each update serves from k batches later, even if that means waiting for it. With 0 a call
        is just `method(x)`.
    priority: "shared" lets both threads compete for the processor. With "server" the adapter stops
        between operations while a prediction runs, so it gets only the time that serving leaves.
    adapt_batch: for streams of single frames. An update takes the latest `adapt_batch` images, and
        BatchNorm serves with the statistics of the last update (at first, the source's). A delay
        then counts batches of that size.
    """

    def __init__(
        self,
        method: Any,
        delay: int | None = None,
        priority: str = "shared",
        adapt_batch: int | None = None,
    ) -> None:
        if not isinstance(getattr(method, "model", None), nn.Module):
            raise TypeError("the runner takes a method, with the predicting network as its .model")
        if delay is not None and (not isinstance(delay, int) or delay < 0):
            raise ValueError(f"delay must be None or a whole number from 0, not {delay!r}")
        if priority not in ("shared", "server"):
            raise ValueError(f"priority must be 'shared' or 'server', not {priority!r}")
        if adapt_batch is not None and (adapt_batch < 2 or delay == 0):
            raise ValueError("adapt_batch must be at least 2, and needs a delay other than 0")
        if delay != 0 and (reason := getattr(method, "inline_only", None)):
            raise ValueError(f"{type(method).__name__} only runs in line (delay 0): {reason}")
        self.device = next(method.model.parameters(), torch.empty(0)).device
        if delay is None and self.device.type == "mps":
            raise ValueError("MPS can crash when two threads use it: give a fixed delay")
        self.method, self.delay = method, delay
        self.priority, self.adapt_batch = priority, adapt_batch
        self._served: list[Update] = []  # the updates that have reached the server

        # The server reads the first copy and the adapter writes the second. They change places only
        # between batches and between updates, so no prediction can see half of an update.
        copies = 0 if delay == 0 else 2
        self._copies = [ServingCopy(method.model, bool(adapt_batch)) for _ in range(copies)]
        self._lanes = Lanes(self.device if copies else torch.device("cpu"), method.model)
        self._adapter = ThreadPoolExecutor(1, "trta-adapter")  # Python joins it at exit
        self._job: Job | None = None  # the update that has not reached the server yet
        self._serving = threading.RLock()  # keeps reset, close and other callers out of a call
        self._starting = threading.Lock()  # keeps an update from starting as a pause begins
        self._pauses: list[None] = []  # a counter that needs no lock
        self._server_idle = threading.Event()
        self._server_idle.set()
        self._frames: deque[Tensor] = deque()  # gathered for the next update
        self._calls = self._batches = self._gathered = 0
        self._closed = False

    def __call__(self, x: Tensor) -> Tensor:
        """Predict. The caller may overwrite `x` afterwards. Raises what the adapter raised."""
        with self._serving:
            if self._closed:
                raise RuntimeError("this runner is closed")
            x = x.to(self.device)
            if self.delay == 0:
                return self._in_line(x)
            if self._job and (self._batches >= self._job.due if self.delay else self._finished()):
                self._take_update()
            with self._lanes.serving() as share:
                try:
                    self._server_idle.clear()
                    with torch.no_grad():
                        logits = self._copies[0].model(x)
                    self._calls += 1
                    if (job := self._finished()) and (not self.delay or job.future.exception()):
                        self._take_update()
                    self._offer(x)
                    if self._job:
                        self._step_aside()
                finally:
                    self._server_idle.set()
                share(x, logits)
            return logits

    @property
    def schedule(self) -> list[Update]:
        """The finished updates: all that is needed to replay a live run without threads."""
        job = self._finished()
        if job and not job.future.exception():
            return [*self._served[: job.number], self._record(job)]
        return self._served[:]

    @property
    def updates(self) -> int:
        """How many updates have finished."""
        job = self._finished()
        return job.number + 1 if job and not job.future.exception() else len(self._served)

    def _record(self, job: Job) -> Update:
        return Update(job.call, max(self._calls, job.call + (self.delay or 0)))

    def _finished(self) -> Job | None:
        job = self._job
        return job if job and job.future.done() else None

    def _in_line(self, x: Tensor) -> Tensor:
        with self._starting:
            if self._pauses:
                with torch.no_grad():
                    logits = self.method.model(x)
            else:
                logits = self.method(x)
                self._served.append(Update(self._calls, self._calls + 1))
        self._calls += 1
        return logits

    def _offer(self, x: Tensor) -> None:
        """Hand the batch over, if the adapter is idle and it is this batch's turn."""
        if self._pauses:
            return
        if self.adapt_batch and len(x):
            if self._frames and self._frames[0].shape[1:] != x.shape[1:]:
                self._drop_frames()
            self._frames.append(private_copy(x))
            self._gathered += len(x)
            while self._gathered - len(self._frames[0]) >= self.adapt_batch:
                self._gathered -= len(self._frames.popleft())
        if self._gathered < (self.adapt_batch or 0):
            return
        turn, self._batches = self._batches, self._batches + 1
        with self._starting:
            if self._job is None and not self._pauses and turn % (self.delay or 1) == 0:
                future = self._start(list(self._frames) or [private_copy(x)])
                due = turn + (self.delay or 0)
                self._job = Job(future, len(self._served), self._calls - 1, due)
            elif self.delay is None:
                return  # the frames keep sliding, so the next update gets the latest
        self._drop_frames()

    def _drop_frames(self) -> None:
        self._frames.clear()
        self._gathered = 0

    def _start(self, frames: list[Tensor]) -> Future[None]:
        # Autocast is per thread, so carry the caller's over. Its cache would outlive a step.
        kind = self.device.type
        dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        autocast = partial(torch.autocast, kind, dtype, enabled, cache_enabled=False)
        update = partial(self._update, frames, self._lanes.adapting(frames), autocast)
        if kind != "mps":
            return self._adapter.submit(update)
        self._server_idle.set()
        done: Future[None] = Future()
        done.set_result(update())
        return done

    @torch.inference_mode(False)
    def _update(self, frames: list[Tensor], lane: Any, autocast: Callable[[], Any]) -> None:
        """The adapter's whole job: one update, written into the spare copy."""
        model, (serving, spare) = self.method.model, self._copies
        with lane, ExitStack() as stack:
            if self.priority == "server":
                stack.enter_context(giving_way(self._give_way))
                stack.callback(self._step_aside)
            x = torch.cat(frames)[-self.adapt_batch :] if self.adapt_batch else frames[0]
            frames.clear()
            with autocast(), measuring(model, list(spare.source_statistics)) as statistics:
                self.method(x)
            values = [value for pair in statistics.values() for value in pair]
            finite = not values or torch.cat(values).isfinite().all()
            spare.load(model, statistics if finite else serving.statistics)

    def _give_way(self) -> None:
        if not (self._server_idle.is_set() or self._pauses):  # a pause must not wait for idle time
            self._step_aside()
            self._server_idle.wait()
            time.sleep(
                0.0005
            )  # or this thread, just woken, could displace the server as it returns

    def _step_aside(self) -> None:
        """Dismiss this thread's OpenMP team, so that the other thread's is the only one.

        With more members than cores, even idle ones, GNU OpenMP sleeps between operations instead
        of spinning, which slows predictions and updates alike.
        """
        if self.priority == "server" and self.device.type == "cpu" and PAUSE_OPENMP:
            PAUSE_OPENMP(1)  # omp_pause_soft: the next operation starts a new team

    def _take_update(self) -> None:
        """Serve the adapter's update from the next call on, or raise its error."""
        if job := self._job:
            if not job.future.exception():  # waits; Ctrl-C here must not lose track of the job
                self._copies.reverse()
                self._served.append(self._record(job))
            self._job = None
            job.future.result()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Finish the update in progress, then learn nothing. Any thread may keep predicting."""
        self._pauses.append(None)
        try:
            with self._starting:
                job = self._job
            wait([job.future] if job else [])
            yield
        finally:
            self._lanes.follow_caller()
            self._pauses.pop()

    def reset(self) -> None:
        """Method, serving copy, `updates` and `schedule` as new."""
        with self.paused(), self._serving:
            try:
                self._take_update()
            finally:
                with torch.inference_mode(False):
                    self.method.reset()
                self._lanes.follow_caller()
                for copy in self._copies:
                    with self._lanes.serving():
                        copy.load(self.method.model, {})
                self._drop_frames()
                self._served, self._calls, self._batches = [], 0, 0

    def close(self) -> None:
        """Finish the update in progress and stop. Raises what the adapter raised."""
        with self.paused(), self._serving:
            self._closed = True
            self._adapter.shutdown()
            self._lanes.synchronize()
            self._drop_frames()
            self._take_update()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class ServingCopy:
    """A copy of a model that shares its frozen weights and owns whatever an update may change."""

    @torch.inference_mode(False)  # an inference tensor could not be written later
    def __init__(self, model: nn.Module, fixed_statistics: bool) -> None:
        frozen = {id(p): p for p in model.parameters() if not p.requires_grad}
        self.model = deepcopy(model, dict(frozen))
        self.statistics: Statistics = {}
        self.source_statistics: Statistics = {}
        layer: Any
        for name, layer in self.model.named_modules() if fixed_statistics else ():
            if not isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
                continue
            if layer.training or layer.running_mean is None or hasattr(layer, "source_mean"):
                mean: Any = getattr(layer, "source_mean", layer.running_mean)
                var: Any = getattr(layer, "source_var", layer.running_var)
                self.source_statistics[name] = mean, var
                del layer.running_mean, layer.running_var  # from here on, set before each pass
                layer.eval().register_forward_pre_hook(partial(self.set_statistics, name))
        self.owned = [name for name, t in tensors(self.model).items() if id(t) not in frozen]
        self.model.requires_grad_(False)

    def set_statistics(self, name: str, layer: Any, inputs: object) -> None:
        chosen = self.statistics.get(name, self.source_statistics[name])
        layer.running_mean, layer.running_var = chosen

    def load(self, model: nn.Module, statistics: Statistics) -> None:
        mine, theirs = tensors(self.model), tensors(model)  # afresh: a method may rebind them
        with torch.no_grad():
            for name in self.owned:
                mine[name].copy_(theirs[name])
        self.statistics = statistics


class Lanes:
    """A CUDA stream for each thread, and the waits between them. Elsewhere it does nothing."""

    def __init__(self, device: torch.device, model: nn.Module) -> None:
        self.device, self.streams = device, []
        if device.type == "cuda":  # serving comes first, with the higher priority
            self.streams = [torch.cuda.Stream(device, priority) for priority in (-1, 0)]
            for tensor in tensors(model).values():  # the method may free one that it still reads
                tensor.record_stream(self.streams[1])
            self.follow_caller()

    def follow_caller(self) -> None:
        """New work comes after whatever the caller has queued, such as writes to the weights."""
        for stream in self.streams:
            stream.wait_stream(torch.cuda.current_stream(self.device))

    @contextmanager
    def serving(self) -> Iterator[Callable[[Tensor, Tensor], None]]:
        """Runs after the caller's work on the batch, and before its work on the logits."""
        if not self.streams:
            yield lambda x, logits: None
            return
        caller, stream = torch.cuda.current_stream(self.device), self.streams[0]

        def share(x: Tensor, logits: Tensor) -> None:  # or the allocator could reuse them too soon
            x.record_stream(stream)
            logits.record_stream(caller)

        stream.wait_stream(caller)
        try:
            with torch.cuda.stream(stream):
                yield share
        finally:
            caller.wait_stream(stream)

    def adapting(self, frames: list[Tensor]) -> Any:
        """Made by the server and entered by the adapter; it ends when the GPU has finished."""
        if not self.streams:
            return ExitStack()
        serving, stream = self.streams
        ready = serving.record_event()  # the frames are copied, and the spare is no longer read

        @contextmanager
        def lane() -> Iterator[None]:
            with torch.cuda.device(self.device), torch.cuda.stream(stream):
                stream.wait_event(ready)
                for frame in frames:
                    frame.record_stream(stream)
                try:
                    yield
                finally:  # queued is not finished; a blocking event waits without spinning
                    stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

        return lane()

    def synchronize(self) -> None:
        for stream in self.streams:
            stream.synchronize()


@contextmanager
def giving_way(pause: Callable[[], None]) -> Iterator[None]:
    """Call `pause` before each of this thread's operations, forward and backward."""

    class Forward(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            pause()
            return func(*args, **(kwargs or {}))

    def unpack(saved: Tensor) -> Tensor:  # backward fetches each operation's saved tensors
        pause()
        return saved

    with Forward(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, unpack):
        yield


@contextmanager
def measuring(model: nn.Module, names: list[str]) -> Iterator[Statistics]:
    """Collect the batch statistics that the named layers meet on their first pass."""
    statistics: Statistics = {}

    def measure(name: str, layer: Any, inputs: tuple[Tensor]) -> None:
        if name not in statistics:
            x = inputs[0].detach()
            mean, var = x.new_zeros(2, x.shape[1], dtype=torch.promote_types(x.dtype, torch.float))
            nn.functional.batch_norm(x, mean, var, training=True, momentum=1.0)
            statistics[name] = mean, var * (1 - x.shape[1] / x.numel())  # biased, as in that pass

    with ExitStack() as hooks:
        for name in names:
            layer = model.get_submodule(name)
            hooks.enter_context(layer.register_forward_pre_hook(partial(measure, name)))
        yield statistics


@torch.inference_mode(False)  # autograd cannot save an inference tensor
def private_copy(x: Tensor) -> Tensor:
    """Cameras and loaders reuse their buffers."""
    return x.detach().clone()


def tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


if __name__ == "__main__":
    from trta_bench.cli import main

    main(["run", *sys.argv[1:]])
