"""Runs array code on threads and devices.

Start at `batching.batches.map_rows`, which runs a batch in chunks, each as a program from
`compilation`. Within a program, `dispatch` chooses between a kernel's pure-JAX reference and a
backend implementation. `cpu` calls a numba implementation through `callbacks`, on `threads`.
"""
