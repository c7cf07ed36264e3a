"""Code that the CUDA implementations have in common.

`ptx` compiles kernels with numba-cuda, `launch` calls them, and `self_test` verifies them before
first use. Only `self_test` can be imported without numba-cuda.
"""
