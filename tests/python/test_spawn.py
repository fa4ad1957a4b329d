"""allstep.spawn() in a real IPython kernel, with functions that are defined in its cells."""

import os
import signal
import sys
import textwrap
from pathlib import Path

import pytest
from jupyter_client import BlockingKernelClient
from support.programs import BUILD, poll, run, started

ENVIRONMENT = {"PYTHONPATH": str(BUILD / "python"), "ALLSTEP_DEVICE": "cpu"}


class Notebook:
    def __init__(self, process, client):
        self.process, self.client = process, client

    def run(self, cell, on_output=lambda text: None):
        """What the cell shows, by stream, and its error's traceback."""
        shown = {"stdout": "", "stderr": "", "error": ""}

        def collect(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                shown[content["name"]] += content["text"]
                on_output(shown["stdout"])
            elif message["msg_type"] == "error":
                shown["error"] = "\n".join([content["ename"], *content["traceback"]])

        cell = textwrap.dedent(cell)
        self.client.execute_interactive(cell, output_hook=collect, stop_on_error=False, timeout=200)
        return shown


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    client = BlockingKernelClient(connection_file=str(folder / "kernel.json"), ip="127.0.0.1")
    client.write_connection_file()
    command = sys.executable, "-m", "ipykernel_launcher", "-f", client.connection_file
    env = {**ENVIRONMENT, "IPYTHONDIR": str(folder)}
    with started(*command, env=env, cwd=folder, stdout=None, stderr=None) as process:
        client.start_channels(hb=False)
        client.is_alive = lambda: process.poll() is None
        client.wait_for_ready(timeout=120)
        opened = Notebook(process, client)
        assert not opened.run("import os, threading, time, allstep, torch")["error"]
        yield opened
        client.stop_channels()


def test_a_cells_function_trains_as_one_process_and_its_output_comes_back(notebook):
    notebook.run("""
        class Net(torch.nn.Linear):
            def loss(self, x):
                return self(x).square().mean()

        x = torch.randn(7, 3, dtype=torch.float64)
        model = Net(3, 2).double()

        def train(group, model, lr):
            replica = allstep.Replica(group, model)
            optimizer = torch.optim.SGD(model.parameters(), lr=lr)
            for batch in allstep.DataLoader(group, x, batch_size=3):
                optimizer.zero_grad()
                replica.skip() if batch is None else replica.backward(model.loss(batch), len(batch))
                optimizer.step()
            print(f"rank {group.rank} of {group.size} is done ✓")
            os.write(2, b"a native library complains\\n")
            return model
    """)
    shown = notebook.run("""
        trained = allstep.spawn(train, 2, model, lr=0.1)
        for batch in x.split(3):
            model.zero_grad()
            model.loss(batch).backward()
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
        assert [type(each) for each in trained] == [Net, Net]
        assert Net.loss.__globals__ is globals()
        for each in trained:
            torch.testing.assert_close(each.state_dict(), model.state_dict(), rtol=0, atol=1e-12)
    """)
    assert not shown["error"]
    assert sorted(shown["stdout"].splitlines()) == [f"rank {r} of 2 is done ✓" for r in range(2)]
    assert shown["stderr"].count("a native library complains") == 2


def test_an_error_names_its_rank_and_line_and_has_the_exception_as_its_cause(notebook):
    shown = notebook.run("""
        class Mistake(Exception):
            pass

        def fail(group):
            if group.rank == 1:
                raise Mistake("no such " + "file")
            group.barrier()

        try:
            allstep.spawn(fail, 2)
        except allstep.PeerError as error:
            print(error.rank, isinstance(error.__cause__, Mistake), error)
    """)
    assert shown["stdout"].startswith("1 True rank 1 failed: Mistake: no such file")
    assert 'raise Mistake("no such " + "file")' in shown["stdout"]


def test_what_cannot_run_is_refused_in_words(notebook):
    for call, text in [
        ("allstep.spawn(2, print)", "write spawn(function, ranks"),
        ("allstep.spawn(print, 0)", "at least one rank"),
        ("allstep.spawn(print, 2, threading.Lock())", "cannot copy"),
        ("allstep.spawn(lambda group: os.kill(os.getpid(), 9), 1)", "SIGKILL"),
    ]:
        assert text in notebook.run(call)["error"]


# The kernel does not outlive the second of these.
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_an_interrupt_or_the_kernel(notebook, ending):
    ranks = []

    def end(output):
        if output.endswith("\n") and not ranks:
            ranks.append(int(output))
            os.kill(notebook.process.pid, ending)
            if ending == signal.SIGKILL:
                raise ProcessLookupError

    cell = "allstep.spawn(lambda group: (print(os.getpid()), time.sleep(600)), 1)"
    if ending == signal.SIGKILL:
        with pytest.raises(ProcessLookupError):
            notebook.run(cell, end)
    else:
        assert notebook.run(cell, end)["error"].startswith("KeyboardInterrupt")
    poll(lambda: not Path(f"/proc/{ranks[0]}").exists(), 30, lambda: "the rank lives on")


def test_a_script_needs_no_guard_but_a_module_that_spawns_on_import_is_refused(tmp_path):
    (tmp_path / "careless.py").write_text(
        "import allstep\ndef rank(group): return group.rank\nallstep.spawn(rank, 1)"
    )
    (tmp_path / "main.py").write_text(
        "import allstep\ndef size(group): return group.size\nprint(allstep.spawn(size, 1))\n"
        "import careless"
    )
    result = run(sys.executable, tmp_path / "main.py", env=ENVIRONMENT, expect=1, deadline=200)
    assert result.stdout == "[1]\n" and "calls spawn() again" in result.stderr
