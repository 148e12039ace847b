"""What Ray runs to start a worker: hands the job to the fork server, and lives as long as the fork does.

It runs as a script, once for each worker, so it imports only the standard library.
"""

import argparse
import importlib.util
import json
import os
import socket
import sys

SOCKET_NAME = "fork"


def run_forked(arguments: list[str]) -> bool:
    """Return once the forked worker has ended, or False at once if the worker cannot be a fork."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context", type=json.loads, default={})
    parser.add_argument("--language")
    options, command = parser.parse_known_args(arguments)
    variables = options.context.pop("env_vars", {})
    python = options.context.pop("py_executable", sys.executable)
    # Anything beyond variables (another interpreter, a working directory, a profiler) needs a real start.
    if python != sys.executable or any(options.context.values()):
        return False

    folder = next(word for word in command if word.startswith("--temp-dir=")).partition("=")[2]
    request = {
        "command": command[next(i for i, word in enumerate(command) if word.endswith(".py")) :],
        "environment": {**os.environ, **{name: os.path.expandvars(text) for name, text in variables.items()}},
    }
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(os.path.join(folder, SOCKET_NAME))
            socket.send_fds(connection, [b"."], [1, 2])
            connection.sendall(json.dumps(request).encode() + b"\n")
            if not connection.recv(1):
                return False
        except ConnectionError:
            return False
        connection.recv(1)
    return True


if __name__ == "__main__" and not run_forked(sys.argv[1:]):
    ray = importlib.util.find_spec("ray")
    assert ray and ray.origin
    script = os.path.join(os.path.dirname(ray.origin), "_private", "workers", "setup_worker.py")
    os.execv(sys.executable, [sys.executable, script, *sys.argv[1:]])
