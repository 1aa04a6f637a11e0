"""The Python interface of gfsl-sweep. All other packages are internal.

A plugin uses `Method`, `Variant` and `Range`. The other names correspond to the commands.
"""

from cluster.errors import ClusterError
from gfsl.errors import InputError
from gfsl_sweep.api import Sweep, Table, compare, inspect, launch, predict, report, table
from search_spaces.distributions import Range
from search_spaces.plugins import Method, Variant

__all__ = [
    "ClusterError",
    "InputError",
    "Method",
    "Range",
    "Sweep",
    "Table",
    "Variant",
    "compare",
    "inspect",
    "launch",
    "predict",
    "report",
    "table",
]
