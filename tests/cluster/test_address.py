import pytest

from cluster.address import Address, ConnectionMode, find_cluster


@pytest.mark.parametrize(
    ("raw_address", "normalized", "mode"),
    [
        (" Head ", "head:6379", ConnectionMode.GCS),
        ("10.0.0.1:7000", "10.0.0.1:7000", ConnectionMode.GCS),
        ("[::1]:7000", "[::1]:7000", ConnectionMode.GCS),
        ("RAY://head/", "ray://head:10001", ConnectionMode.CLIENT),
        ("http://head", "http://head:8265", ConnectionMode.JOBS),
        ("https://proxy/ray/", "https://proxy:443/ray", ConnectionMode.JOBS),
    ],
)
def test_address_is_parsed_and_normalized(raw_address, normalized, mode):
    address = Address.parse(raw_address)
    assert (str(address), address.mode) == (normalized, mode)
    assert Address.parse(normalized) == address


@pytest.mark.parametrize(
    ("raw_address", "environment_address", "expected"),
    [
        (None, "", "None"),
        (None, "a:1", "a:1"),
        ("auto", "a:1", "a:1"),
        ("b:2", "a:1", "b:2"),
        ("Local", "a:1", "None"),
        (None, "local", "None"),
    ],
)
def test_option_takes_precedence_over_ray_address(
    monkeypatch, raw_address, environment_address, expected
):
    monkeypatch.setenv("RAY_ADDRESS", environment_address)
    assert str(find_cluster(raw_address)) == expected
