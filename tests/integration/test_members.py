"""Who is in a job with --min-ranks, as ranks and nodes come and go."""

import os
import re
import signal
import time

import pytest
from launcher.helpers import background, free_port, parent_of, state, wait_until
from support.hardware import need_mpi
from support.namespaces import cluster
from support.programs import ALLSTEP, BUILD, TEST_BIN, run

MEMBER = TEST_BIN / "member"
STANDIN = BUILD / "tests" / "lib" / "liballstep_standin.so"
TOO_FEW = 69


class Job:
    """The launchers of one job, and what their workers have printed."""

    def __init__(self, start, folder):
        self.start = start
        self.folder = folder
        self.nodes = []
        self.backend = "shm"
        # Longer than any deadline here, so that only the launcher's news can end a wait in time.
        self.env = {"ALLSTEP_DEVICE": "cpu", "ALLSTEP_TIMEOUT": "600"}

    def use(self, backend):
        self.backend = backend
        if backend == "nccl":
            if not STANDIN.exists():
                pytest.skip("built without CUDA's headers")
            self.env |= {"ALLSTEP_DEVICE": "", "ALLSTEP_DEVICE_PLUGIN": str(STANDIN)}

    def launch(self, flags, host=None):
        command = [ALLSTEP, "run", *flags.split(), MEMBER]
        self.nodes.append(self.start(*(host.command(*command) if host else command), env=self.env))
        return self.nodes[-1]

    def text(self):
        return "".join(node.text() for node in self.nodes)

    def expect(self, pattern):
        return wait_until(lambda: re.search(pattern, self.text(), re.MULTILINE), self.text)

    def expect_group(self, *ids, holders=None):
        """Waits until each has summed over this group, and returns the step at which it formed."""
        listed = ",".join(map(str, ids))
        form = rf"of {listed} holders {holders or len(ids)} step (\d+) on {self.backend}$"
        (step,) = {self.expect(f"^rank {rank} {form}")[1] for rank in range(len(ids))}
        return int(step)

    def pid(self, member):
        return int(self.expect(rf"^ready {member} (\d+)$")[1])

    def kill(self, member, number=signal.SIGKILL):
        os.kill(self.pid(member), number)

    def order(self, member, word):
        (self.folder / f"order-{member}").write_text(word)

    def stop(self):
        (self.folder / "stop").touch()
        return self.nodes[0].end(0)


@pytest.fixture
def job(tmp_path):
    with background(tmp_path) as start:
        yield Job(start, tmp_path)


@pytest.mark.parametrize("backend", ["shm", "nccl"])
def test_ranks_leave_and_join_until_too_few_are_left(job, backend):
    job.use(backend)
    node = job.launch("-n 3 --min-ranks 2 --max-restarts 1")
    job.expect_group(0, 1, 2)
    job.order(3, "pause")
    job.kill(0)
    job.expect_group(1, 2)
    job.expect("pausing 3")
    job.order(3, "")
    assert job.expect_group(1, 2, 3, holders=2) > 0
    job.kill(1)
    job.expect_group(2, 3)
    job.kill(2)
    job.expect_group(3)
    text = node.end(TOO_FEW)
    assert "stopped with 1 rank left, below --min-ranks 2" in text
    assert "going on with 3 ranks: 1, 2, 3; new: 3" in text
    assert text.count("ready ") == 4


@pytest.mark.parametrize(("backend", "victim"), [("shm", 0), ("shm", 2), ("nccl", 2)])
def test_a_death_while_the_others_reconnect_is_survived(job, backend, victim):
    job.use(backend)
    job.launch("-n 4 --min-ranks 2")
    job.expect_group(0, 1, 2, 3)
    job.order(1, "pause")
    job.expect("pausing 1")
    job.kill(3)
    job.expect(f"asking {victim}")
    time.sleep(0.5)  # For its request to leave.
    job.kill(victim, signal.SIGSTOP)
    job.order(1, "")
    job.expect("going on with 3 ranks")
    job.kill(victim)
    job.expect_group(*(member for member in range(3) if member != victim))
    job.stop()


def test_ranks_that_hang_or_freeze_are_killed_but_one_that_asked_for_time_is_not(job):
    job.env["ALLSTEP_TIMEOUT"] = "3"
    job.launch("-n 4 --min-ranks 1")
    job.expect_group(0, 1, 2, 3)
    job.order(3, "pause")
    job.expect_group(0, 1, 2)
    assert state(job.pid(3)) is None
    job.expect(r"rank 3 \(.*\) did not answer the other ranks, and has been killed")
    job.order(1, "work")
    job.expect("pausing 1")
    job.kill(0, signal.SIGSTOP)
    job.expect(r"rank 0 \(.*\) was frozen")
    time.sleep(4)
    job.order(1, "")
    job.expect_group(1, 2)
    job.stop()


def test_below_the_minimum_the_survivors_wait_for_a_replacement_that_is_on_its_way(job):
    job.launch("-n 2 --min-ranks 2 --max-restarts 3")
    job.expect_group(0, 1)
    job.order(2, "throw")
    job.order(1, "ecc")
    job.expect_group(0, 3, holders=1)
    assert re.search(r"before it had joined, rank 2 .* exited with code 1", job.stop())
    assert " of 0 " not in job.text()


def test_the_replacement_of_a_frozen_rank_gets_time_to_start(job):
    job.env["ALLSTEP_TIMEOUT"] = "2"
    job.launch("-n 3 --min-ranks 3 --max-restarts 5")
    job.expect_group(0, 1, 2)
    job.kill(1, signal.SIGSTOP)
    job.kill(2)
    job.expect_group(0, 3, 4, holders=1)
    assert "before it had joined" not in job.stop()


def test_a_joiner_that_comes_too_late_is_dismissed(job):
    job.launch("-n 2 --min-ranks 1 --max-restarts 1")
    job.expect_group(0, 1)
    job.order(2, "pause")
    job.kill(1)
    job.expect("pausing 2")
    job.stop()
    assert state(job.pid(2)) is None


def test_the_loss_of_all_who_hold_the_state_is_a_restart(job):
    job.launch("-n 2 --min-ranks 1 --max-restarts 2")
    job.expect_group(0, 1)
    job.order(2, "pause")
    job.kill(1)
    job.expect("pausing 2")
    job.kill(0)
    job.expect("restart 2 of 2")
    wait_until(lambda: job.text().count(" of 0,1 ") == 4, job.text)
    job.stop()


@pytest.mark.parametrize(
    ("word", "said"), [("throw", "a mistake on 1"), ("twice", "has made its group already")]
)
def test_a_mistake_ends_the_job_with_its_error(job, word, said):
    node = job.launch("-n 3 --min-ranks 1 --max-restarts 5")
    job.expect_group(0, 1, 2)
    job.order(1, word)
    text = node.end(1)
    assert re.search(rf"rank 1 \(.*\) exited with code 1\n.*last lines.*\n.*{said}", text), text
    assert text.count("ready ") == 3 and "going on" not in text


def test_one_crash_is_survived_and_a_second_ends_the_job_with_the_first(job):
    node = job.launch("-n 3 --min-ranks 1")
    job.expect_group(0, 1, 2)
    job.order(2, "crash")
    job.expect_group(0, 1)
    job.order(0, "crash")
    verdict = node.end(128 + signal.SIGSEGV).partition("a second rank has crashed")[2]
    assert re.search(r"rank 2 \(.*\) was killed by SIGSEGV", verdict)


def test_a_program_that_does_not_recover_fails_as_without_the_flag(job):
    (job.folder / "naive").touch()
    node = job.launch("-n 2 --min-ranks 1")
    job.expect_group(0, 1)
    job.kill(1)
    assert "must recover from a PeerError" in node.end(128 + signal.SIGKILL)


def test_a_program_that_knows_nothing_of_allstep_is_restarted():
    script = 'test "$TORCHELASTIC_RESTART_COUNT$RANK" = 01 && kill -9 $$; echo done'
    flags = ("-n", 2, "--min-ranks", 1, "--max-restarts", 1)
    assert "restart 1 of 1" in run(ALLSTEP, "run", *flags, "sh", "-c", script).stderr


def test_the_console_follows_rank_0(job):
    node = job.launch("-n 3 --min-ranks 1 --local-ranks-filter 0")
    job.expect("^rank 0 of 0,1,2 ")
    job.kill(0)
    job.expect("^rank 0 of 1,2 ")
    job.stop()
    assert not re.search("^rank [12] of", node.text(), re.MULTILINE)


def test_a_signal_stops_joiners_too(job):
    node = job.launch("-n 2 --min-ranks 1 --max-restarts 5")
    job.expect_group(0, 1)
    job.order(2, "pause")
    job.kill(1)
    job.expect("pausing 2")
    node.signal(signal.SIGTERM)
    assert node.end(128 + signal.SIGTERM).count("ready ") == 3


def test_nodes_come_and_go_and_a_spare_takes_a_free_place(job):
    flags = f"--nnodes 1:2 --rdzv-endpoint 127.0.0.1:{free_port()} --local-addr 127.0.0.1"
    flags += " --rdzv-conf last_call_timeout=0 --min-ranks 1"
    job.launch(f"{flags} -n 1")
    job.expect_group(0)
    second = job.launch(f"{flags} -n 2")
    job.expect(r"^rank 2 of 0,(1,2|2,1) ")
    spare = job.launch(f"{flags} -n 1")
    job.expect("waits as a spare")
    second.signal(signal.SIGKILL)
    job.expect_group(0, 3, holders=1)
    job.kill(0)
    job.expect_group(3)
    job.stop()
    spare.end(0)


def test_a_node_that_gets_sigterm_leaves_alone_if_the_others_can_spare_it(job):
    flags = f"--nnodes 3 --master-port {free_port()} --local-addr 127.0.0.1 -n 1 --min-ranks 2"
    first, second, third = (job.launch(f"{flags} --node-rank {node}") for node in range(3))
    job.expect_group(0, 1, 2)
    second.signal(signal.SIGTERM)
    assert "the others go on without it" in second.end(128 + signal.SIGTERM)
    job.expect_group(0, 2)
    third.signal(signal.SIGTERM)
    assert "did not answer" not in first.end(128 + signal.SIGTERM)


@pytest.mark.parametrize("backend", ["tcp", "nccl"])
def test_a_host_that_is_cut_off_kills_its_ranks_and_joins_again(job, backend):
    job.use(backend)
    with cluster(2) as hosts:
        flags = "--nnodes 2 --master-addr host0 --min-ranks 2 --max-restarts 2"
        flags += " --rdzv-conf keep_alive_interval=0.5"
        job.launch(f"{flags} --node-rank 0 -n 2", hosts[0])
        other = job.launch(f"{flags} --node-rank 1 -n 1", hosts[1])
        job.expect_group(0, 1, 2)
        job.kill(0)
        job.expect_group(1, 2, 3, holders=2)
        with hosts[1].partitioned():
            job.backend = "shm" if backend == "tcp" else backend
            job.expect_group(1, 3)
            wait_until(lambda: state(job.pid(2)) is None)
        job.backend = backend
        job.expect_group(1, 3, 4, holders=2)
        job.stop()
        other.end(0)


def test_a_frozen_node_that_wakes_can_do_nothing(job):
    flags = f"--nnodes 2 --master-port {free_port()} --local-addr 127.0.0.1 -n 1 --min-ranks 1"
    flags += " --rdzv-conf keep_alive_interval=0.5"
    job.launch(f"{flags} --node-rank 0")
    other = job.launch(f"{flags} --node-rank 1")
    job.expect_group(0, 1)
    frozen = (parent_of(job.pid(1)), job.pid(1))
    for pid in frozen:
        os.kill(pid, signal.SIGSTOP)
    job.expect_group(0)
    os.kill(frozen[0], signal.SIGCONT)
    assert "lost node 0" in other.end(1)
    assert state(frozen[1]) is None
    job.stop()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("run -n 2 --min-ranks 3 true", "--min-ranks 3 is more than the job's 2 workers"),
        ("run --min-ranks 0 true", "--min-ranks must be a whole number from 1"),
        ("eval job.toml --min-ranks 1", "applies only to allstep run and train"),
    ],
)
def test_bad_use_is_refused(words, said):
    assert said in run(ALLSTEP, *words.split(), expect=2).stderr


def test_under_open_mpi_the_flag_falls_back_to_a_restart():
    need_mpi()
    script = 'test "$TORCHELASTIC_RESTART_COUNT$RANK" = 01 && kill -9 $$; echo "[$ALLSTEP_MEMBER]"'
    flags = ("-n", 2, "--min-ranks", 1, "--max-restarts", 1)
    result = run(ALLSTEP, "run", *flags, "sh", "-c", script, env={"ALLSTEP_BACKEND": "mpi"})
    assert "--min-ranks falls back to restarting" in result.stderr
    assert "restart 1 of 1" in result.stderr and "[]" in result.stdout
