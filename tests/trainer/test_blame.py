"""The launcher names the rank whose backward threw, though its peers end first."""

from support.programs import ALLSTEP, run
from trainer.jobs import PROBE, probe_job


def test_a_failed_backward_is_blamed_on_its_rank(tmp_path):
    job = probe_job(tmp_path, {"task.failing_rank": 1})
    # Rank 1 ends once rank 0 has been reaped.
    script = f"""
    trap '' TERM; echo $$ >pid$RANK; {PROBE} {job.config}
    while [ $RANK = 1 ] && [ -e /proc/$(cat pid0) ]; do sleep 0.01; done
    exit $((10 + RANK))"""
    result = run(ALLSTEP, "run", "-n", 2, "sh", "-c", script, expect=11, cwd=tmp_path)
    assert "backward broke" in result.stderr.rpartition("allstep: rank 1 (pid ")[2]
