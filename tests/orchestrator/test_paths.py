from pathlib import Path

import pytest

from orchestrator.paths import parse_location


@pytest.mark.parametrize(
    ("raw_argument", "expected_text"),
    [
        (" S3://lab/a/ ", "s3://lab/a"),
        ("s3://key:se?c/r@t@lab/a?region=x", "s3://lab/a"),
        ("s3://lab/a@b?endpoint_override=host:1", "s3://lab/a@b"),
        ("abfs://container@account/a", "abfs://container@account/a"),
    ],
)
def test_uri_is_formatted_without_credentials(raw_argument, expected_text):
    assert str(parse_location(raw_argument)) == expected_text


def test_file_uri_is_parsed_as_path():
    assert parse_location("file:///a%20b/c") == Path("/a b/c")
