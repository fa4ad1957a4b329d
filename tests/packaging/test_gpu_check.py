"""The driver of scripts/gpu-check.sh. ctest runs its rehearsal's suites by their label."""

import sys
import time

import pytest
from gpu_check.report import StageResult, print_report
from gpu_check.stages import STAGES
from gpu_check.suites import Runner, Suite, list_suites
from launcher.helpers import state, wait_until
from support.programs import BUILD, SOURCE, run


def suite(name, script, *labels, takes_turns=True):
    return Suite(name, ["sh", "-c", script], {}, list(labels), takes_turns)


def run_stage(*suites, seconds=60, gpus=1):
    return StageResult(STAGES["rest"], 0, Runner(time.monotonic() + seconds, gpus).run(suites))


def test_the_default_stages_fit_in_eight_minutes():
    assert sum(stage.budget for stage in STAGES.values() if stage.name != "long") <= 480


@pytest.mark.parametrize("device", ["gpu", "standin"])
def test_every_stage_has_suites_and_every_suite_a_stage(device):
    assert {each.stage for each in list_suites(BUILD, [device])} == STAGES.keys() - {"build"}


def test_the_rehearsal_runs_each_file_of_the_default_stages():
    def files(device):
        chosen = (each for each in list_suites(BUILD, [device]) if each.stage != "long")
        return {(each.stage, each.name.split(":")[0].split("_on_")[0]) for each in chosen}

    rehearsed = files("standin")
    for stage, name in files("gpu"):
        assert {(stage, name), (stage, name.rpartition("/")[0])} & rehearsed


def test_the_table_tells_every_outcome_and_one_hides_no_other(capsys):
    result = run_stage(
        suite("broken", "exit 1"),
        suite("skips", "echo 'SKIPPED [1] file.py:3: no privileges'; exit 77"),
        suite(
            "lacks",
            "true",
            f"needs:pytest~={pytest.__version__}",
            "needs:absent_package",
            "needs:numpy~=1.0.0",
        ),
        suite("large", "exit 1", "multi-gpu"),
        suite("sound", "echo noise; echo '| ms |'; echo '| 12 |'"),
    )
    capsys.readouterr()
    print_report("Heading", [result])
    assert capsys.readouterr().out.endswith(
        "| 1 of 5 passed; FAILED: `broken`; NOT RUN (no privileges): `skips`; "
        "NOT RUN (Python lacks absent_package, numpy~=1.0.0): `lacks`; "
        "needs several GPUs: `large` |\n"
        "\n| ms |\n| 12 |\n\nNot passed: rest.\n"
    )


def test_only_the_want_of_more_gpus_is_excused():
    sound, large = suite("sound", "true"), suite("large", "false", "multi-gpu")
    assert run_stage(sound, large).passed
    assert not run_stage(sound, large, gpus=2).passed
    assert not run_stage(sound, suite("skips", "exit 77")).passed
    assert not run_stage(sound, seconds=0).passed
    assert not run_stage().passed


def test_jobs_on_a_shared_gpu_take_turns(tmp_path):
    script = f"mkdir {tmp_path}/gpu && sleep 0.1 && rmdir {tmp_path}/gpu"
    assert run_stage(*(suite(name, script) for name in "abc")).passed


def test_a_suite_that_hangs_is_ended_with_its_job_and_leaves_time_to_the_next(tmp_path):
    test = tmp_path / "hangs.py"
    test.write_text(
        "from support.programs import run\n"
        f"run('sh', '-c', 'echo $$ > {tmp_path}/pid; exec sleep 600', deadline=600)"
    )
    hangs = Suite("hangs", [sys.executable, test], {"PYTHONPATH": str(SOURCE / "tests")}, [], True)
    result = run_stage(hangs, suite("next", "true"), seconds=8)
    assert [outcome.verdict for outcome in result.outcomes] == ["OUT OF TIME", "passed"]
    wait_until(lambda: state(int((tmp_path / "pid").read_text())) is None)


@pytest.mark.parametrize(
    ("word", "env", "message"),
    [
        ("timing", {}, "timing is none of build, demo, exactness"),
        ("demo=soon", {}, "not a number of seconds"),
        ("demo", {"PYTHON": "/no/python"}, "there is no /no/python"),
        ("demo", {"ALLSTEP_REQUIRE_GPUS": "many"}, "not a number from 1"),
        ("demo", {"ALLSTEP_REQUIRE_GPUS": "999"}, "needs 999 GPU(s), but torch sees"),
    ],
)
def test_bad_use_is_named_before_anything_is_built(tmp_path, word, env, message):
    env = {"PYTHON": sys.executable, "ALLSTEP_BUILD_DIR": str(tmp_path / "build"), **env}
    assert message in run(SOURCE / "scripts/gpu-check.sh", word, env=env, expect=2).stderr
    assert not (tmp_path / "build").exists()
