"""Compiles JAX programs for an H100 with no GPU or driver. They cannot run."""

import functools

import jax
from jax.experimental import topologies

from jaxcp.kernels.cuda.launch import DeviceProperties
from jaxcp.runtime.compilation.programs import COMPILER_OPTIONS, SEQUENTIAL_OPTIONS

MEMORY_BYTES = 80 * 2**30
DEVICE_INFO = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "memory_bandwidth": 3350 * 10**9,
    "device_memory_size": MEMORY_BYTES,
    "cuda_compute_capability": "{ major: 9 }",
}
H100 = DeviceProperties(DEVICE_INFO["core_count"], DEVICE_INFO["shared_memory_per_block_optin"])
# XLA would query the device for the scratch size of CUB's sort.
OPTIONS = COMPILER_OPTIONS | SEQUENTIAL_OPTIONS | {"xla_gpu_enable_cub_radix_sort": False}


@functools.cache
def get_device():
    fields = " ".join(f"{name}: {value}" for name, value in DEVICE_INFO.items())
    target = f'gpu_device_info {{ {fields} }} platform_name: "CUDA"'
    topology = topologies.get_topology_desc(platform="cuda", target_config=target, topology="1x1x1")
    return topology.devices[0]


def compile_program(function, *arguments):
    sharding = jax.NamedSharding(jax.sharding.Mesh([get_device()], ["rows"]), jax.P())

    def to_abstract_array(array):
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        return jax.ShapeDtypeStruct(array.shape, dtype, sharding=sharding)

    return jax.jit(function).lower(*jax.tree.map(to_abstract_array, arguments)).compile(OPTIONS)
