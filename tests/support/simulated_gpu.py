"""Runs the CUDA kernels on a CPU, by passing each launch to numba's simulator."""

import inspect
import threading
import time

import jax
import numpy as np
from numba.cuda.simulator import kernel as simulator

from jaxcp.kernels.cuda import launch, ptx, tree_walks, warp
from jaxcp.kernels.neighbors import cuda, cuda_top_k
from jaxcp.kernels.routing import cuda_windows
from jaxcp.runtime import host
from jaxcp.runtime.callbacks import call_host_callback
from jaxcp.runtime.compilation import platforms
from tests.support import offline_h100

POISON_BYTE = 0x7B  # decodes to a huge value in any dtype, which exposes uninitialised reads
WINDOW_THREADS = 16  # each is a Python thread
BARRIER_TIMEOUT = 60  # seconds, after which a lane is assumed to have skipped an exchange


class FakeWarp:
    """Implements value exchange between lanes, which the simulator lacks."""

    def __init__(self):
        self.lane_values = [None] * warp.LANES
        self.barrier = threading.Barrier(warp.LANES, self._publish, BARRIER_TIMEOUT)

    def _publish(self):
        self.published = tuple(self.lane_values)

    def exchange(self, lane, value):
        self.lane_values[lane] = value
        self.barrier.wait()
        return self.published


class FakeCuda:
    """Replaces `numba.cuda` in the functions that kernels call."""

    def __init__(self):
        self.warps = [FakeWarp() for _ in range(ptx.THREADS // warp.LANES)]

    def __getattr__(self, name):
        return getattr(simulator._get_kernel_context(), name)

    @property
    def lane(self):
        return self.threadIdx.x % warp.LANES

    def _gather_from_lanes(self, mask, value):
        assert mask == warp.ALL_LANES
        return self.warps[self.threadIdx.x // warp.LANES].exchange(self.lane, value)

    def shfl_sync(self, mask, value, lane):
        return self._gather_from_lanes(mask, value)[lane]

    def shfl_xor_sync(self, mask, value, bits):
        return self._gather_from_lanes(mask, value)[self.lane ^ bits]

    def shfl_up_sync(self, mask, value, step):
        return self._gather_from_lanes(mask, value)[
            self.lane - step if self.lane >= step else self.lane
        ]

    def ballot_sync(self, mask, vote):
        return sum(
            int(lane_vote) << lane
            for lane, lane_vote in enumerate(self._gather_from_lanes(mask, vote))
        )


class Pointer:
    """A flat view of an array with the annotated dtype; rejects out-of-range indices."""

    def __init__(self, buffer, annotation):
        self.entries = np.asarray(buffer).reshape(-1).view(annotation.dtypes[0])

    def __getitem__(self, index):
        assert index >= 0
        return self.entries[index]

    def __setitem__(self, index, value):
        assert index >= 0
        self.entries[index] = value


def simulate_launch(kernel, blocks, arrays, output):
    def run_kernel(_, outputs, *inputs):
        np.asarray(outputs[0]).view(np.uint8).fill(POISON_BYTE)
        parameters = inspect.signature(kernel.function).parameters.values()
        pairs = zip([*inputs, *outputs], parameters, strict=True)
        pointers = [Pointer(buffer, parameter.annotation) for buffer, parameter in pairs]
        shape = tuple(blocks), kernel.threads, 0, kernel.shared_bytes
        simulator.FakeCUDAKernel(kernel.function, False)[shape](*pointers)

    return call_host_callback(run_kernel, arrays, [output])[0]


def poll_with_sleep(thread):
    """The simulator polls its threads without a pause, which starves them."""
    time.sleep(1e-4)
    return threading.Thread.is_alive(thread)


def install_simulator(monkeypatch):
    """Make every dispatch take its CUDA branch, or its pure-JAX branch if it has none."""
    fake_cuda = FakeCuda()
    for module in (tree_walks, warp, cuda, cuda_top_k):
        monkeypatch.setattr(module, "cuda", fake_cuda)
    monkeypatch.setattr(simulator.BlockThread, "is_alive", poll_with_sleep)
    run_with_wraparound = np.errstate(over="ignore")(simulator.BlockThread.run)  # GPU integers wrap
    monkeypatch.setattr(simulator.BlockThread, "run", run_with_wraparound)
    monkeypatch.setattr(cuda_windows, "THREADS", WINDOW_THREADS)
    monkeypatch.setattr(launch.DeviceProperties, "from_default_device", lambda: offline_h100.H100)
    monkeypatch.setattr(launch, "_call_ptx", simulate_launch)
    monkeypatch.setattr(jax.lax, "platform_dependent", take_cuda_branch)
    monkeypatch.setattr(host, "_is_on_cpu", lambda: False)
    monkeypatch.setattr(platforms, "_has_only_cpu", lambda: False)


def take_cuda_branch(*arguments, default, cuda=None, cpu=None):
    return (cuda or default)(*arguments)
