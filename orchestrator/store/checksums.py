"""A checksum of a whole file, stored in that file as text.

Parquet's page checksums cover neither the footer nor the page headers, and DuckDB ignores them.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

_PREFIX = b"gfsl-sweep-crc32:"
_DIGIT_COUNT = 8

# A writer puts this after all user data, and `fill_checksum` replaces its digits.
CHECKSUM_PLACEHOLDER = _PREFIX.decode() + "0" * _DIGIT_COUNT


def fill_checksum(content: bytes) -> bytes:
    """Return `content` with the CRC-32 of all its other bytes in its `CHECKSUM_PLACEHOLDER`."""
    start = content.rindex(_PREFIX) + len(_PREFIX)
    return content[:start] + _compute_digits(content, start) + content[start + _DIGIT_COUNT :]


def has_checksum(content: bytes) -> bool:
    return content.rfind(_PREFIX) >= 0


def has_valid_checksum(content: bytes) -> bool:
    start = content.rfind(_PREFIX) + len(_PREFIX)
    return start >= len(_PREFIX) and content.startswith(_compute_digits(content, start), start)


def _compute_digits(content: bytes, start: int) -> bytes:
    view = memoryview(content)
    return b"%08x" % zlib.crc32(view[start + _DIGIT_COUNT :], zlib.crc32(view[:start]))


def encode_json(document: Mapping[str, Any], indent: int | None = None) -> bytes:
    """Serialize `document` with an additional last key, `checksum`."""
    text = json.dumps({**document, "checksum": CHECKSUM_PLACEHOLDER}, indent=indent)
    return fill_checksum(text.encode())


def decode_json(content: bytes) -> dict[str, Any]:
    """Return the document that `encode_json` serialized.

    Raises:
        ValueError: If the checksum is absent or wrong.
    """
    if not has_valid_checksum(content):
        raise ValueError("checksum mismatch")
    return {key: value for key, value in json.loads(content).items() if key != "checksum"}
