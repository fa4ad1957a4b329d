"""benchmarks/run.py and its harness. Nothing here depends on how long anything takes."""

import json
import sys

from support.programs import BUILD, SOURCE, run

RUN = sys.executable, SOURCE / "benchmarks/run.py"
PAGE = "Before.\n\n<!-- table: objects -->\nOld.\n<!-- end -->\n\nAfter.\n"


def folders(tmp_path):
    """The flags for a build and docs of the test's own, since results are kept in the build."""
    for name in ("bin", "python"):
        (tmp_path / name).symlink_to(BUILD / name)
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/performance.md").write_text(PAGE)
    return "--build", tmp_path, "--docs-folder", tmp_path / "docs"


def test_a_part_that_fails_loses_none_of_the_others_rows(tmp_path):
    flags = folders(tmp_path)
    (tmp_path / "bin").unlink()
    (tmp_path / "bin").mkdir()  # Without the trainer and the benchmarks' programs.
    (tmp_path / "bin/allstep").symlink_to(BUILD / "bin/allstep")
    result = run(*RUN, "all_reduce", "objects", "--quick", "--docs", *flags, expect=1)
    assert "Failed: all_reduce" in result.stdout
    assert "Failed: objects" not in result.stdout
    page = (tmp_path / "docs/performance.md").read_text()
    assert "| `gather` of 10,000 strings |" in page.partition("After.")[0]
    assert "Old." not in page
    assert "All figures are of" in page
    assert (tmp_path / "docs/performance.png").read_bytes().startswith(b"\x89PNG")


def test_a_rows_latest_figures_decide_whether_its_target_is_missed(tmp_path):
    flags = folders(tmp_path)
    (tmp_path / "benchmark-results").mkdir()
    target = {"above": "PyTorch", "below": "allstep", "least": 2}
    for ours, code, verdict in (
        ([1, 2], 0, "| 3.00 (≥ 2) |"),
        ([2, 4], 1, "| 1.50 (≥ 2, **missed**) |"),
    ):
        figures = {"PyTorch": [3, 6], "allstep": ours}
        row = {
            "table": "objects",
            "name": "a",
            "unit": "ms",
            "figures": figures,
            "targets": [target],
        }
        with open(tmp_path / "benchmark-results/objects.jsonl", "a") as file:
            print(json.dumps(row), file=file)
        run(*RUN, "--only-docs", *flags, expect=code)
        page = (tmp_path / "docs/performance.md").read_text()
        assert verdict in page
        assert page.count("| a |") == 1
