"""GPU libraries that are timed against jaxcp if they are installed."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.timing import measure_seconds

NEIGHBOR_COUNT = 25
TORCH_BATCH_SIZE = 2**16


def is_available(package: str) -> bool:
    return jax.default_backend() == "gpu" and importlib.util.find_spec(package) is not None


def wrap_cupy_call(run: Callable, queries: np.ndarray, on_host: bool) -> Callable[[], Any]:
    import cupy

    if on_host:
        return lambda: jax.tree.map(cupy.asnumpy, run(cupy.asarray(queries)))
    device_queries = cupy.asarray(queries)
    return lambda: (run(device_queries), cupy.cuda.runtime.deviceSynchronize())


@functools.cache
def load_forest_baselines(forest: Any) -> Callable[[np.ndarray, bool], dict[str, Callable]]:
    """Load nvForest with its defaults, and in float32 with the fastest layout and chunk size."""
    if not is_available("nvforest"):
        return lambda queries, on_host: {}
    import nvforest

    default = nvforest.load_from_sklearn(forest, device="gpu")
    layouts = [
        nvforest.load_from_sklearn(forest, device="gpu", precision="single", layout=layout)
        for layout in ("depth_first", "breadth_first", "layered")
    ]

    def make_baselines(queries: np.ndarray, on_host: bool) -> dict[str, Callable]:
        candidates = [
            lambda rows, model=model, size=2**power: model.predict(rows, chunk_size=size)
            for model in layouts
            for power in range(6)
        ]
        tuning_queries = queries[: 2**18]
        best = min(
            candidates,
            key=lambda run: measure_seconds(wrap_cupy_call(run, tuning_queries, False), 0),
        )
        runs = {"nvForest": default.predict, "nvForest, tuned": best}
        return {name: wrap_cupy_call(run, queries, on_host) for name, run in runs.items()}

    return make_baselines


def make_neighbor_baselines(
    references: np.ndarray, queries: np.ndarray, on_host: bool
) -> dict[str, Callable]:
    if is_available("cuvs"):
        import cupy
        from cuvs.neighbors import brute_force

        index = brute_force.build(cupy.asarray(references), metric="sqeuclidean")

        def search(rows: Any) -> list:
            return [
                cupy.asarray(chunk) for chunk in brute_force.search(index, rows, NEIGHBOR_COUNT)
            ]

        return {"cuVS": wrap_cupy_call(search, queries, on_host)}
    if is_available("torch"):
        import torch

        points = torch.as_tensor(references, device="cuda")
        norms = points.square().sum(dim=1)
        device_queries = None if on_host else torch.as_tensor(queries, device="cuda")

        def run() -> None:
            rows = (
                torch.as_tensor(queries, device="cuda")
                if device_queries is None
                else device_queries
            )
            results = [
                torch.addmm(norms, chunk, points.T, alpha=-2).topk(NEIGHBOR_COUNT, largest=False)
                for chunk in rows.split(TORCH_BATCH_SIZE)
            ]
            for output in zip(*results, strict=True):
                torch.cat(output).to("cpu" if on_host else "cuda")
            torch.cuda.synchronize()

        return {"PyTorch matmul and topk": run}
    return {}
