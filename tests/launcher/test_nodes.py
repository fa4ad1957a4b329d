"""Several launchers: on loopback, and in network namespaces where the network matters."""

import contextlib
import hmac
import os
import random
import signal
import socket
import struct
import time

import pytest
from launcher.helpers import (
    LONG_GRACE,
    READY_THEN_SLEEP,
    free_port,
    launch,
    parent_of,
    shell,
    state,
    wait_until,
)
from support.namespaces import cluster

LOOPBACK_ONLY = ("--local-addr", "127.0.0.1")
PLACE = "echo place $RANK/$WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE $TORCHELASTIC_RESTART_COUNT"
# Runs until it is stopped or the file "end" appears.
UNTIL_END = f"{PLACE}; echo ready $$; until [ -e end ]; do sleep 0.02; done"


@pytest.fixture
def port():
    return free_port()


def static(port, rank, nodes=2):
    return ("--nnodes", nodes, "--node-rank", rank, "--master-port", port, *LOOPBACK_ONLY)


def elastic(port, nodes="1:3", settings="last_call_timeout=0"):
    meeting = ("--rdzv-backend", "c10d", "--rdzv-endpoint", f"localhost:{port}", "--rdzv-id", "job")
    return ("--nnodes", nodes, *meeting, "--rdzv-conf", settings, *LOOPBACK_ONLY)


def connect(port):
    def attempt():
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port), timeout=60)

    return wait_until(attempt)


def test_static_nodes_start_in_any_order_and_differ_in_size(start, port):
    script = PLACE + " $LOCAL_RANK $MASTER_PORT"
    nodes = {r: start(*shell(script, *static(port, r, 3), "-n", r + 1)) for r in (2, 1, 0)}
    for node, first in [(0, 0), (1, 1), (2, 3)]:
        expected = [f"place {first + i}/6 {node}/3 0 {i} {port}" for i in range(node + 1)]
        assert sorted(nodes[node].end(0).splitlines()) == expected


def test_the_first_node_of_a_static_job_may_leave_out_its_rank(start, port):
    flags = ("--nnodes", 3, "--rdzv-endpoint", f"127.0.0.1:{port}", *LOOPBACK_ONLY)
    nodes = {0: start(*shell(PLACE, *flags))}
    nodes |= {rank: start(*shell(PLACE, *flags, "--node-rank", rank)) for rank in (2, 1)}
    for rank, node in nodes.items():
        assert node.end(0) == f"place {rank}/3 {rank}/3 0\n"


def test_nodes_that_were_suspended_together_do_not_lose_each_other(start, tmp_path, port):
    alive = ("--rdzv-conf", "keep_alive_interval=0.2,keep_alive_max_attempt=10")
    nodes = [start(*shell(UNTIL_END, *static(port, rank), *alive)) for rank in (0, 1)]
    keepers = [parent_of(node.pids()[0]) for node in nodes]
    for keeper in keepers:
        os.kill(keeper, signal.SIGSTOP)
    time.sleep(2.2)
    for keeper in keepers:
        os.kill(keeper, signal.SIGCONT)
        time.sleep(0.1)
    (tmp_path / "end").touch()
    for node in nodes:
        node.end(0)


def test_a_failure_restarts_every_node_and_all_report_it(start, port):
    script = f"""
    attempt=$TORCHELASTIC_RESTART_COUNT; {PLACE}
    if [ $RANK = 0 ]; then touch $attempt; exec sleep 600; fi
    until [ -e $attempt ]; do sleep 0.01; done; echo trouble $attempt >&2; exit 9"""
    nodes = [start(*shell(script, *static(port, r), "--max-restarts", 1)) for r in (0, 1)]
    for rank, node in enumerate(nodes):
        text = node.end(9)
        assert node.lines("place") == [f"{rank}/2 {rank}/2 0", f"{rank}/2 {rank}/2 1"]
        assert text.count("allstep: rank 1 ") == 2 and text.endswith("    trouble 1\n")


def test_a_timeout_lists_who_is_missing(start, port):
    patience = ("--rdzv-conf", "timeout=0.2")
    text = launch("true", *static(port, 0, 3), *patience, expect=1).stderr
    assert f"here: node 0 ({socket.gethostname()}); missing: node 1, node 2" in text
    text = launch("true", *static(port, 1, 3), *patience, expect=1).stderr
    assert f"missing: node 0 at 127.0.0.1:{port} (Connection refused)" in text


@pytest.mark.parametrize("rank", [0, 1])
def test_a_signal_ends_the_wait_for_nodes(start, tmp_path, port, rank):
    node = start(*shell("true", *static(port, rank), "--log-dir", "logs"))
    wait_until(lambda: list(tmp_path.glob("logs/*")))
    node.signal(signal.SIGTERM)
    assert "waiting for" in node.end(143)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_node_fails_a_job_without_restarts(start, port, lost):
    nodes = [start(*shell(READY_THEN_SLEEP, *static(port, r), *LONG_GRACE)) for r in (0, 1)]
    workers = [node.pids()[0] for node in nodes]
    nodes[lost].signal(signal.SIGKILL)
    assert f"lost node {lost} " in nodes[1 - lost].end(1)
    wait_until(lambda: not any(map(state, workers)))


@pytest.mark.parametrize("lost", [0, 1])
def test_a_static_job_takes_a_lost_node_back(start, tmp_path, port, lost):
    def node(rank):
        script = "echo launch $ALLSTEP_LAUNCH_ID; " + UNTIL_END
        return start(*shell(script, *static(port, rank), "--max-restarts", 1))

    nodes = [node(0), node(1)]
    for running in nodes:
        running.pids()
    nodes[lost].signal(signal.SIGKILL)
    nodes[1 - lost].lines("allstep: lost node")
    (tmp_path / "end").touch()
    nodes.append(node(lost))
    assert f"place {lost}/2 {lost}/2 1" in nodes[2].end(0)
    nodes[1 - lost].end(0)
    assert len({launch_id for each in nodes for launch_id in each.lines("launch")}) == 1


@pytest.mark.parametrize(("number", "code"), [(signal.SIGKILL, -9), (signal.SIGTERM, 75)])
def test_an_elastic_job_grows_for_free_and_goes_on_when_it_shrinks(
    start, tmp_path, port, number, code
):
    command = shell("trap 'exit 75' TERM; " + UNTIL_END, *elastic(port), "--max-restarts", 1)
    first = start(*command)
    first.pids()
    second = start(*command)
    assert second.lines("place") == ["1/2 1/2 0"]
    first.pids(2)
    second.signal(number)
    second.end(code)
    assert first.lines("place", 3) == ["0/1 0/1 0", "0/2 0/2 0", "0/1 0/1 1"]
    (tmp_path / "end").touch()
    first.end(0)


def test_a_signal_to_one_node_of_a_fixed_job_lets_all_save(start, port):
    script = "trap 'echo saved; exit 75' USR1; " + READY_THEN_SLEEP
    nodes = [start(*shell(script, *static(port, r), "--max-restarts", 3)) for r in (0, 1)]
    for node in nodes:
        node.pids()
    nodes[1].signal(signal.SIGUSR1)
    for node in nodes:
        assert node.end(75).count("saved") == 1


def test_nodes_that_do_not_belong_are_turned_away(start, port):
    secret = {"ALLSTEP_SECRET": "right"}
    first = start(*shell(PLACE, *static(port, 0, 3)), env=secret)
    connect(port).close()
    for flags, env, reason in [
        (static(port, 1, 3), {"ALLSTEP_SECRET": "wrong"}, "another ALLSTEP_SECRET"),
        (static(port, 1, 3), {}, "another ALLSTEP_SECRET"),
        ((*static(port, 1, 3), "--rdzv-id", "other"), secret, "another --rdzv-id"),
        (static(port, 1, 4), secret, "--nnodes 3, not 4"),
    ]:
        result = launch("echo started", *flags, env=env, expect=2)
        assert reason in result.stderr and not result.stdout
    twins = [start(*shell(PLACE, *static(port, 1, 3)), env=secret) for _ in range(2)]
    refused = wait_until(lambda: [twin for twin in twins if twin.process.poll() is not None])
    assert "--node-rank 1 is taken" in refused[0].end(2)
    launch(PLACE, *static(port, 2, 3), env=secret)
    assert "turned away a node at 127.0.0.1" in first.end(0)


@pytest.mark.parametrize("nodes", ["1:2", "2"])
def test_a_second_job_without_a_name_is_turned_away(start, tmp_path, port, nodes):
    def node(*arguments):
        flags = [flag for flag in elastic(port, nodes) if flag not in ("--rdzv-id", "job")]
        return (*shell(UNTIL_END, *flags), *arguments)

    (config := tmp_path / "job.toml").write_text("first")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    job = [start(*node(config))]
    connect(port).close()
    # The nodes that found a job of a fixed size may each have their own arguments.
    job.append(start(*node(config, *(["--node=1"] if nodes == "2" else []))))
    job[1].pids()
    before = job[0].lines("place", 1 if nodes == "2" else job[0].text().count("0/1 0/1") + 1)

    refusals = [start(*node(config, "--out=second")).end(2)]
    refusals.append(start(*node(config), cwd=elsewhere).end(2))
    config.write_text("second")
    refusals.append(start(*node(config)).end(2))
    assert all("another job has this endpoint" in text and "place" not in text for text in refusals)
    (tmp_path / "end").touch()
    job[0].end(0)
    assert job[0].lines("place") == before and before[-1] == "0/2 0/2 0"


def test_each_generations_workers_share_a_secret_of_their_own(start, port):
    script = "echo secret $ALLSTEP_JOB_SECRET; echo ready $$; sleep 600"
    env = {"ALLSTEP_SECRET": "right"}
    nodes = [start(*shell(script, *static(port, r), "--max-restarts", 1), env=env) for r in (0, 1)]
    os.kill([node.pids()[0] for node in nodes][1], signal.SIGKILL)
    first, second = (node.lines("secret", 2) for node in nodes)
    assert first == second and len({*first, "right", ""}) == 4


def frame(kind, *fields):
    def field(value):
        return struct.pack("<i", value) if isinstance(value, int) else field(len(value)) + value

    return field(bytes([kind]) + b"".join(map(field, fields)))


@pytest.mark.parametrize(("key", "code"), [(b"right", 42), (b"guessed", 2)])
def test_a_node_obeys_only_a_coordinator_that_knows_the_secret(start, key, code):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        flags = static(server.getsockname()[1], 1)
        node = start(*shell("true", *flags), env={"ALLSTEP_SECRET": "right"})
        with server.accept()[0] as peer:
            peer.sendall(frame(0, b"allstep", 4, b"challenge"))
            size = peer.recv(4, socket.MSG_WAITALL)
            join = size + peer.recv(struct.unpack("<i", size)[0], socket.MSG_WAITALL)
            assert b"right" not in join
            proof = hmac.digest(key, b"coordinator" + join, "sha256")
            peer.sendall(frame(2, proof, 5000, 15000) + frame(10, 42, b"obeyed"))
            node.end(code)


def test_the_port_survives_stray_traffic(start, port):
    first = start(*shell(PLACE, *static(port, 0)))
    noise = random.Random(0)
    strays = [b"GET / HTTP/1.0\r\n\r\n", b"\xff" * 4, frame(10, 3, b"stop"), frame(8, 15)]
    for stray in [*strays, b"\0\x80\0\0" + noise.randbytes(1 << 20)]:
        with connect(port) as peer, contextlib.suppress(ConnectionError):
            peer.sendall(stray)
            while peer.recv(4096):  # Until the launcher hangs up.
                pass
    with contextlib.ExitStack() as idlers:
        for _ in range(300):
            idlers.enter_context(connect(port)).sendall(b"\x10\0")
        launch(PLACE, *static(port, 1))
        assert first.end(0) == "place 0/2 0/2 0\n"


@pytest.mark.parametrize("kind", ["static", "elastic"])
def test_a_busy_port_fails_at_once(kind):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        flags = static(port, 0) if kind == "static" else elastic(port)
        assert f"port {port} is in use" in launch("true", *flags, expect=1).stderr


@pytest.fixture
def hosts():
    with cluster() as pair:
        yield pair


@pytest.mark.parametrize(
    ("flags", "master"),
    [
        ("--master-addr fd77::1 --node-rank {}", "fd77::1"),
        ("--rdzv-endpoint [fd77::1]:1234", "fd77::1"),
        ("--rdzv-endpoint host0", "host0"),
    ],
)
def test_hosts_meet_by_address_or_name(start, hosts, flags, master):
    script = "echo $(hostname) $RANK $MASTER_ADDR"
    nodes = [
        start(*hosts[i].command(*shell(script, "--nnodes", 2, *flags.format(i).split())))
        for i in (1, 0)
    ]
    assert [node.end(0) for node in nodes] == [f"host1 1 {master}\n", f"host0 0 {master}\n"]


def test_one_node_listens_nowhere_and_needs_no_name(hosts):
    hosts[0].run("hostname", "unknown-to-any-resolver")
    script = "echo $MASTER_ADDR; awk '$4 == \"0A\"' /proc/net/tcp /proc/net/tcp6"
    assert hosts[0].run(*shell(script)) == "127.0.0.1\n"
    assert hosts[0].bytes_sent() < 1000


def test_a_partition_shrinks_the_job_and_its_end_restores_it(start, tmp_path, hosts):
    flags = ("--nnodes", "1:2", "--rdzv-endpoint", "10.77.0.1", "--max-restarts", 1, *LONG_GRACE)
    flags += ("--rdzv-conf", "keep_alive_interval=0.2,keep_alive_max_attempt=10")
    first, second = (start(*host.command(*shell(UNTIL_END, *flags))) for host in hosts)
    first.pids()
    (cut_off,) = second.pids()
    with hosts[1].partitioned():
        assert "(host1): it has not answered for 2 s" in first.lines("allstep: lost node 1")[0]
        second.lines("allstep: lost the coordinator")
        assert state(cut_off) is None
        first.pids(2)
    assert first.lines("place", 3) == ["0/2 0/2 0", "0/1 0/1 1", "0/2 0/2 1"]
    assert second.lines("place", 2) == ["1/2 1/2 0", "1/2 1/2 1"]
    (tmp_path / "end").touch()
    first.end(0)
    second.end(0)
