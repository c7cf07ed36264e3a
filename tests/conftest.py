import gc
import os
from importlib.metadata import version

import pytest
from hypothesis import settings

# OpenMP's threads busy-wait, which stalls the other xdist workers.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Most programs run once, so compilation time matters more than run time.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
if os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] == "1" and version("jaxlib").startswith("0.10."):
    # These compile a third faster. XLA aborts on an unknown flag, hence the version check.
    flags = "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", flags)

# Full collections would traverse all of JAX's caches, for over a tenth of the run time.
gc.set_threshold(50_000, 20, 100)
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=12, database=None)
settings.load_profile("quick")

# Calls in these modules are checked against their annotations. Modules with numba intrinsics or
# CUDA kernels are excluded, since their compilers need undecorated functions.
TYPE_CHECKED_MODULES = [
    "conformal",
    "data",
    "decisions",
    "estimators",
    "forest",
    "methods",
    "models",
    "online",
    "predictors",
    "preprocessing",
    "shift",
    "storage",
    "training",
    "trees",
    "kernels.boosting.reference",
    "kernels.masked_means",
    "kernels.neighbors.reference",
    "kernels.neighbors.index",
    "kernels.neighbors.nearest",
    "kernels.order_statistics.contents",
    "kernels.order_statistics.reference",
    "kernels.routing.reference",
]


def import_jaxcp_with_type_checks():
    from jaxtyping import install_import_hook

    import tests.support.annotations  # noqa: F401  # the hook resolves the checker by name

    modules = [f"jaxcp.{name}" for name in TYPE_CHECKED_MODULES]
    with install_import_hook(modules, "tests.support.annotations.build_checker"):
        import jaxcp

        for name in jaxcp.__all__:  # each is imported on first access
            getattr(jaxcp, name)


def configure_jax():
    import jax

    from jaxcp.runtime.compilation import stored_programs

    # The training loops are optimised: they are compiled once, and run in every default fit.
    stored_programs.COMPILER_OPTIONS = {
        "xla_backend_optimization_level": 3,
        "xla_llvm_disable_expensive_passes": False,
    }
    if "xla_cpu_use_fusion_emitters" in os.environ.get("XLA_FLAGS", ""):
        stored_programs.COMPILER_OPTIONS["xla_cpu_use_fusion_emitters"] = True
    jax.config.update("jax_numpy_rank_promotion", "raise")
    # Recording each operation's traceback slows every lowering, because pytest's stack is deep.
    jax.config.update("jax_traceback_in_locations_limit", 0)


def pytest_configure(config):
    # xdist's controller runs no tests, and its imports would delay the start of the workers.
    is_distributed = config.getoption("tx", None) and not config.option.collectonly
    if is_distributed and not hasattr(config, "workerinput"):
        config.option.loadscopereorder = False  # keep the order set below
    else:
        import_jaxcp_with_type_checks()
        configure_jax()


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Apply `slow_except(*ids)`: mark every other case of a parametrized test as `slow`."""
    items = yield
    if isinstance(items, list) and items and (marker := items[0].get_closest_marker("slow_except")):
        if unknown_ids := set(marker.args) - {item.callspec.id for item in items}:
            raise ValueError(f"{items[0].originalname} has no cases {sorted(unknown_ids)}")
        for item in items:
            if item.callspec.id not in marker.args:
                item.add_marker("slow")
    return items


def pytest_collection_modifyitems(items):
    """Run the kernels' tests first, so that each worker compiles different numba kernels."""
    items.sort(key=lambda item: item.path.parent.name != "kernels")


@pytest.fixture
def unchecked(monkeypatch):
    """Disable the annotation checks, which take a third of a simulation's time."""
    monkeypatch.setattr("jaxtyping.config.jaxtyping_disable", True)
    # A nested function would still be decorated at each call of the enclosing one.
    monkeypatch.setattr("jaxtyping.jaxtyped", lambda **_: lambda function: function)


@pytest.fixture(params=["auto", "jax"])
def backend(request):
    import jaxcp

    with jaxcp.backend(request.param):
        yield request.param
