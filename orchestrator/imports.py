"""Makes the large libraries quicker to import."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suspend_gc() -> Iterator[None]:
    """Disable garbage collection in the block, then call `gc.freeze()`. Speeds up large imports."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def hide_module(module: str) -> Iterator[None]:
    """Make imports of `module` fail in the block, unless it is already imported."""
    sys.modules.setdefault(module, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[module] is None:
            del sys.modules[module]
