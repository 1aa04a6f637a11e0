"""The registry of the built-in methods, with their variants and default search spaces."""

from gfsl.registry import METHODS, MethodRegistry
from search_spaces.defaults import get_default_space
from search_spaces.variants import VARIANTS

BUILTIN_REGISTRY = MethodRegistry(
    methods=METHODS,
    variants=VARIANTS,
    search_spaces={
        name: {task: get_default_space(name, task) for task in definition.defaults}
        for name, definition in METHODS.items()
    },
)
resolve_method = BUILTIN_REGISTRY.resolve_method
