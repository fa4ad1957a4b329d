"""Starts scripts without importing torch in each worker, which is most of a small job's time.

`warm_start.py serve ADDRESS MODULE...` imports the modules once. The launcher then starts
`warm_start.py ADDRESS SCRIPT ARGUMENT...`: the server forks, and runs the script with this
process's environment and working directory.
"""

import gc
import json
import os
import socket
import sys


def run_script(connection):
    import runpy
    import threading

    request, streams, _, _ = socket.recv_fds(connection, 1 << 20, 2)
    sys.argv, folder, environment = json.loads(request)
    os.dup2(streams[0], 1)
    os.dup2(streams[1], 2)
    os.environ.clear()
    os.environ.update(environment)
    threading.Thread(target=lambda: os._exit(len(connection.recv(1)) + 1), daemon=True).start()
    os.chdir(folder)
    sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")


def serve(listener):
    import signal

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("ready", flush=True)
    while True:
        connection, _ = listener.accept()
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if memoryview(peer).cast("I")[1] == os.getuid() and os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if (worker := os.fork()) == 0:
                return run_script(connection)
            try:
                connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))
            finally:
                os._exit(0)
        connection.close()


with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as own:
    if sys.argv[1] == "serve":
        for module in sys.argv[3:]:
            __import__(module)
        gc.freeze()  # A worker would spend most of a second on these objects as it exits.
        own.bind("\0" + sys.argv[2])
        own.listen()
        serve(own)
    else:
        own.connect("\0" + sys.argv[1])
        request = json.dumps([sys.argv[2:], os.getcwd(), dict(os.environ)])
        socket.send_fds(own, [request.encode()], [1, 2])
        sys.exit(int(own.recv(16)))
