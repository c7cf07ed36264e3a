"""Run-time checks of jaxcp's annotations, named axes included."""

from typing import Self

from beartype import BeartypeConf, FrozenDict, beartype

# The import hook decorates each method separately, so beartype cannot resolve `Self`.
_decorate = beartype(
    conf=BeartypeConf(is_pep484_tower=True, hint_overrides=FrozenDict({Self: object}))
)
_checkers = {}


def build_checker(stub):
    """Apply beartype to `stub`, an empty function that jaxtyping generates from a signature.

    jaxtyping generates new stubs whenever a nested `def` executes, so checkers are cached. They
    are built at the first call, which shortens the import.
    """
    key = stub.__module__, stub.__qualname__, stub.__code__, tuple(stub.__annotations__.items())
    checker = None

    def check_call(*args, **kwargs):
        nonlocal checker
        if checker is None:
            checker = _checkers[key] = _checkers.get(key) or _decorate(stub)
        return checker(*args, **kwargs)

    return check_call
