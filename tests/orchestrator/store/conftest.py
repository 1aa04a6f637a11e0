import pytest

from tests.helpers.stores import create_toy_plan, write_store


@pytest.fixture
def writer(workspace):
    """The writer of a store in `DIRECTORY` that has seven runs, one in each part."""
    return write_store(create_toy_plan())
