"""Launches a kernel from XLA, so that no Python code runs during a call.

This is the adapter for XLA's internal PTX custom call. If it fails, so does the self-test.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxcp.kernels.cuda.ptx import THREADS, Kernel, load_ptx
from jaxcp.runtime.arrays import Tensor

TARGET = "__gpu$xla.gpu.ptx"


class DeviceProperties(NamedTuple):
    multiprocessor_count: int
    shared_bytes: int
    """The maximum shared memory of a block."""

    @classmethod
    def from_default_device(cls) -> "DeviceProperties":
        device = jax.local_devices()[0]
        return cls(device.core_count, device.shared_memory_per_block_optin)


class GridShape(NamedTuple):
    x: int
    y: int = 1
    z: int = 1

    @classmethod
    def from_thread_count(cls, thread_count: int, y: int = 1, z: int = 1) -> "GridShape":
        """A grid with enough blocks along x for `thread_count` threads."""
        return cls(-(-thread_count // THREADS), y, z)


def launch_kernel(
    kernel: Kernel,
    blocks: GridShape,
    sizes: Sequence[int | Tensor],
    inputs: Sequence[Tensor],
    output: jax.ShapeDtypeStruct,
) -> jax.Array:
    """Run `kernel(sizes, *inputs, output)` on flat arrays in C order.

    `sizes` is passed as an array, so one compiled kernel serves every shape. Output entries that
    the kernel does not write are undefined.
    """
    arrays = [jnp.asarray(array) for array in (jnp.array(sizes, jnp.int32), *inputs)]
    if any(array.dtype.itemsize != 4 for array in arrays):
        raise TypeError(f"{kernel.name} takes 32-bit arrays, not {[a.dtype for a in arrays]}.")
    if not output.size:
        return jnp.zeros(output.shape, output.dtype)
    return _call_ptx(kernel, blocks, arrays, output)


def _call_ptx(
    kernel: Kernel, blocks: GridShape, arrays: Sequence[jax.Array], output: jax.ShapeDtypeStruct
) -> jax.Array:
    settings = {
        "name": _quote_string(kernel.name),
        "kernel_type": _quote_string("ptx"),
        "kernel_data": _quote_string(load_ptx(kernel)),
        "grid_x": blocks.x,
        "grid_y": blocks.y,
        "grid_z": blocks.z,
        "block_x": kernel.threads,
        "block_y": 1,
        "block_z": 1,
        "shared_mem_bytes": kernel.shared_bytes,
        "output_indices": [len(arrays)],
    }
    attributes = ", ".join(f"{name} = {value}" for name, value in settings.items())
    call = jax.ffi.ffi_call(
        TARGET, [output], custom_call_api_version=2, legacy_backend_config=f"{{{attributes}}}"
    )
    return call(*arrays)[0]


def _quote_string(text: str) -> str:
    """Quote as an MLIR string literal, the syntax in which XLA reads the settings."""
    escapes = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\t": " "})
    return f'"{text.translate(escapes)}"'
