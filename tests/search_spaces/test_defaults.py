import pytest

from gfsl.registry import METHODS
from search_spaces.defaults import get_default_space
from search_spaces.distributions import Range
from tests.helpers.synthetic_data import list_method_tasks


@pytest.mark.parametrize(("name", "task"), list_method_tasks(variants=False))
def test_default_space_contains_defaults_and_ranges_keep_pack_shape(name, task):
    method = METHODS[name].defaults[task]
    for parameter, distribution in get_default_space(name, task).items():
        assert (
            method.values[parameter] in distribution and parameter not in method.inactive_parameters
        )
        for bound in (
            (distribution.low, distribution.high) if isinstance(distribution, Range) else ()
        ):
            assert method.with_values({parameter: bound}).shape == method.shape
