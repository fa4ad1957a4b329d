"""Network namespaces that stand in for the hosts of a cluster.

with cluster() as (first, second):
    run(*first.command("ping", "-c1", second.address))

Each host has its own host name, a loopback, and one interface on a common network, where it knows
the others by name. They share the file system and nothing of the real network. Nothing is left
behind even if the test is killed: a host ends when the pipe to the process that holds it closes.
"""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.hardware import mpirun

INTERFACE = "eth0"
SUBNET = "10.77.0.0/24"


def _find(tool):
    path = shutil.which(tool, path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    if path is None:
        pytest.fail(f"{tool} is not installed; scripts/setup.sh installs it")
    return path


@dataclass
class Host:
    name: str
    address: str
    address6: str
    pid: int
    # A stand-in for ssh, called as `remote_shell HOST COMMAND`: mpirun's plm_rsh_agent.
    remote_shell: Path

    def command(self, *words):
        """The command that runs `words` on this host, in the caller's working directory."""
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--wd=.", *words]

    def run(self, *words, text=None):
        command = [str(word) for word in self.command(*words)]
        return subprocess.check_output(command, input=text, text=True, timeout=60)

    def bytes_sent(self):
        (link,) = json.loads(self.run(_find("ip"), "-json", "-stats", "link", "show", INTERFACE))
        return link["stats64"]["tx"]["bytes"]

    def limit_sending(self, rate):
        """`rate` as tc takes it, such as "500mbit". It holds on the cable between the first two."""
        cable = "to0" if self.name == "host0" else INTERFACE
        bucket = ("tbf", "rate", rate, "burst", "256kb", "latency", "50ms")
        self.run(_find("tc"), "qdisc", "replace", "dev", cable, "root", *bucket)

    @contextlib.contextmanager
    def partitioned(self):
        """Silently drops all packets to and from the other hosts."""
        rules = f"""table inet partition {{
            chain input {{ type filter hook input priority 0; iifname "{INTERFACE}" drop; }}
            chain output {{ type filter hook postrouting priority 0; oifname "{INTERFACE}" drop; }}
        }}"""
        self.run(_find("nft"), "-f", "-", text=rules)
        yield
        self.run(_find("nft"), "delete", "table", "inet", "partition")


def _kill_everything_in(network):
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(process / "ns/net") == network:
                os.kill(int(process.name), signal.SIGKILL)


@contextlib.contextmanager
def _namespace(name, hosts_file):
    script = 'hostname "$0" && mount --bind "$1" /etc/hosts && echo ready && exec cat'
    with subprocess.Popen(
        ["unshare", "--net", "--uts", "--mount", "sh", "-c", script, name, hosts_file],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as holder:
        if (answer := holder.stdout.readline()) != "ready\n":
            if os.geteuid() != 0 or "not permitted" in answer or "denied" in answer:
                pytest.skip(f"no privileges for network namespaces: {answer.strip()}")
            pytest.fail(f"cannot make a network namespace: {answer}")
        network = os.readlink(f"/proc/{holder.pid}/ns/net")
        assert network != os.readlink("/proc/self/ns/net")
        try:
            yield holder.pid
        finally:
            _kill_everything_in(network)


def _connect(hosts):
    def configure(host, *lines):
        host.run(_find("ip"), "-batch", "-", text="\n".join(lines) + "\n")

    # The first host's interface is a bridge, with a cable to each of the others.
    lines = [f"link add {INTERFACE} type bridge"]
    for index, host in enumerate(hosts[1:]):
        lines.append(f"link add to{index} type veth peer name {INTERFACE} netns {host.pid}")
        lines.append(f"link set to{index} master {INTERFACE} up")
    configure(hosts[0], *lines)
    for host in hosts:
        configure(
            host,
            "link set lo up",
            f"link set {INTERFACE} addrgenmode none",
            f"address add {host.address}/24 dev {INTERFACE}",
            f"address add {host.address6}/64 dev {INTERFACE} nodad",
            f"link set {INTERFACE} up",
        )


def _write_remote_shell(hosts):
    lines = ["#!/bin/sh", "host=$1; shift", "case $host in"]
    for host in hosts:
        enter = shlex.join(host.command("sh", "-c"))
        lines.append(f'  {host.name}|{host.address}) exec {enter} "$*";;')
    lines += ["esac", 'echo "no such host: $host" >&2; exit 255', ""]
    hosts[0].remote_shell.write_text("\n".join(lines))
    hosts[0].remote_shell.chmod(0o755)


def mpirun_across(hosts, slots, *command):
    """The command that starts CPU ranks on the hosts, so many on each."""
    places = ",".join(f"{host.name}:{count}" for host, count in zip(hosts, slots, strict=True))
    settings = {
        "plm_rsh_agent": hosts[0].remote_shell,
        "btl": "self,vader,tcp",
        "btl_tcp_if_include": SUBNET,
    }
    flags = [word for setting in settings.items() for word in ("--mca", *setting)]
    start = mpirun(sum(slots), "--host", places, "-x", "ALLSTEP_DEVICE=cpu", *flags)
    return hosts[0].command(*start, *command)


@contextlib.contextmanager
def cluster(count=2):
    """Yields `count` hosts, or skips the test. What still runs on them at the end is killed."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        places = [(f"host{i}", f"10.77.0.{i + 1}", f"fd77::{i + 1}") for i in range(count)]
        entries = ["127.0.0.1 localhost", "::1 localhost"]
        entries += [f"{address} {name}\n::ffff:{address} {name}" for name, address, _ in places]
        (folder / "hosts").write_text("\n".join(entries) + "\n")
        hosts = []
        for name, address, address6 in places:
            pid = stack.enter_context(_namespace(name, folder / "hosts"))
            hosts.append(Host(name, address, address6, pid, folder / "remote-shell"))
        _connect(hosts)
        _write_remote_shell(hosts)
        yield hosts
