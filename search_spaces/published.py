"""The accuracies that the GRACE and CGFL papers report for the built-in methods."""

import csv
from functools import cache
from pathlib import Path
from typing import NamedTuple


class PublishedResult(NamedTuple):
    """An accuracy and its ± value, in percent. Strings preserve the paper's number of digits."""

    percent: str
    uncertainty: str


PublishedResults = dict[tuple[str, str], dict[tuple[str, int, int], PublishedResult]]


@cache
def load_published_results() -> PublishedResults:
    """Return the results by (method, paper), then by (data set, way, shot)."""
    results: PublishedResults = {}
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            setting = row["dataset"], int(row["way"]), int(row["shot"])
            results_by_setting = results.setdefault((row["method"], row["paper"]), {})
            results_by_setting[setting] = PublishedResult(row["percent"], row["uncertainty"])
    return results
