"""The registry of setups. A setup is a function from a `Fold` to a `SetupOutput`."""

import pkgutil
from collections.abc import Iterable
from functools import partial

from sklearn.frozen import FrozenEstimator

import jaxcp
from benchmarks.paper.models import fit_full_forest
from benchmarks.paper.peers import PEERS
from benchmarks.paper.protocol import LEVELS, Fold, Setup, SetupOutput
from benchmarks.paper.published import PUBLISHED, SWEEP
from jaxcp.methods import METHODS, Method


def library_method(method: str | Method, fold: Fold) -> SetupOutput:
    """Run `ConformalRegressor(method=method)` on the forest that the other setups use."""
    if method == "adaptive":
        # By default, Adaptive does not recenter a frozen forest.
        method = METHODS[method](recenter=True)  # type: ignore[call-arg]
    forest = FrozenEstimator(fit_full_forest(fold))
    model = jaxcp.ConformalRegressor(forest, method=method, n_jobs=1, random_state=fold.seed)
    model.fit(fold.X, fold.y)
    return SetupOutput(model.predict(fold.X_test), model.predict_interval(fold.X_test, LEVELS))


LIBRARY: dict[str, Setup] = {name: partial(library_method, name) for name in METHODS}
FAMILIES = {"published": PUBLISHED, "sweep": SWEEP, "library": LIBRARY, "peers": PEERS}
SETUPS = PUBLISHED | LIBRARY | PEERS | SWEEP


def resolve_setups(names: Iterable[str]) -> dict[str, Setup]:
    """Resolve each name as a family, a registered setup, or `module:function`."""
    setups: dict[str, Setup] = {}
    for name in names:
        if name in FAMILIES:
            setups |= FAMILIES[name]
        elif name in SETUPS:
            setups[name] = SETUPS[name]
        else:
            setups[name] = _import_setup(name)
    return setups


def _import_setup(name: str) -> Setup:
    if ":" not in name:
        available = ", ".join([*FAMILIES, *PUBLISHED, *LIBRARY, *PEERS])
        raise ValueError(
            f"There is no setup {name!r}. Pass module:function, or one of: {available}."
        )
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"Cannot import {name} ({error}). Put it on PYTHONPATH.") from error
