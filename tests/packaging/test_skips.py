"""A file whose tests all skip never shows as passed, and CI skips only for want of a GPU."""

import sys

import pytest
from support.hardware import ALL_SKIPPED
from support.programs import SOURCE, run


@pytest.mark.parametrize(
    ("body", "locally", "in_ci"),
    [
        ("def test(): pytest.skip('no privileges')", ALL_SKIPPED, 1),
        ("pytest.importorskip('a_package_that_is_absent')", ALL_SKIPPED, 1),
        ("def test(): pytest.skip('needs 2 GPU(s), found 0')", ALL_SKIPPED, ALL_SKIPPED),
        ("def test_a(): pytest.skip('no privileges')\ndef test_b(): pass", 0, 1),
        ("def test_a(): pytest.skip('needs a GPU')\ndef test_b(): pass", 0, 0),
    ],
)
def test_the_exit_code_tells(tmp_path, body, locally, in_ci):
    file = tmp_path / "test_file.py"
    file.write_text(f"import pytest\n{body}\n")
    command = sys.executable, "-m", "pytest", "-c", SOURCE / "tests" / "pytest.ini"
    for ci, code in (("", locally), ("1", in_ci)):
        env = {"CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        run(*command, "--rootdir", tmp_path, file, env=env, expect=code)
