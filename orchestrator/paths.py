"""Parses the paths and URIs that users pass as arguments or write in a spec."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote


@dataclass(frozen=True)
class Uri:
    """The URI of a directory in an object store. `text` may contain credentials."""

    text: str

    def __str__(self) -> str:
        """Return the URI without its credentials and query string."""
        return re.sub("://[^/@]*:.*@", "://", self.text).partition("?")[0].rstrip("/")


def parse_path(text: str) -> Path:
    """Parse a path and expand `~`. Unlike `Path.expanduser`, keep an unknown `~name` unchanged."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def find_existing_path(text: str, spec_directory: Path) -> Path | None:
    """Look for a path relative to `spec_directory`, then relative to the working directory."""
    path = parse_path(text)
    return next((option for option in (spec_directory / path, path) if option.exists()), None)


def parse_location(text: str) -> Path | Uri:
    """Parse a local path, a `file://` URI (also returned as a path) or an object store's URI."""
    if not (match := re.fullmatch(r"\s*([a-z][a-z0-9+]+)://(.*?)\s*", text, re.IGNORECASE)):
        return parse_path(text)
    scheme, location = match[1].lower(), match[2]
    if scheme == "file":
        return Path(unquote(location.removeprefix("localhost")))
    return Uri(f"{scheme}://{location}")
