"""Attributes warnings to the user's call, whatever the depth of jaxcp's own frames."""

import inspect
import traceback
import warnings


def warn_at_caller(message: str, category: type[Warning] = UserWarning) -> None:
    frames = traceback.walk_stack(inspect.currentframe())
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    outermost = max(depth for depth, name in enumerate(modules) if name.startswith("jaxcp."))
    warnings.warn(message, category, stacklevel=outermost + 2)
