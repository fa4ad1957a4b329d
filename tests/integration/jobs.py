"""Starts the test worker and reads its reports."""

import json

from support.programs import TEST_BIN

JOB = TEST_BIN / "job"


def reports_in(output, ranks):
    lines = [line for line in output.splitlines() if line.startswith("{")]
    reports = sorted(map(json.loads, lines), key=lambda report: report["rank"])
    assert [(each["rank"], each["size"]) for each in reports] == [(r, ranks) for r in range(ranks)]
    return reports


def assert_exact(reports):
    for report in reports:
        assert report["distance_trained"] > 1e-3
        assert all(error < 1e-9 for error in report["errors"])
        assert report["hashes"] == reports[0]["hashes"]
