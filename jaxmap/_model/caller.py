"""Give a warning at the line of the user's program that called jaxmap."""

import sys
import traceback
import warnings


def warn_caller(message: str, category: type[Warning]) -> None:
    """Warn from the nearest frame that is neither jaxmap's nor JAX's."""
    frames = traceback.walk_stack(sys._getframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    outside = (
        k for k, name in enumerate(packages, 1) if name not in ("jaxmap", "jax", "contextlib")
    )
    warnings.warn(message, category, stacklevel=next(outside, 1))
