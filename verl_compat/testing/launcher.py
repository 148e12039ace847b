"""What Ray runs to start a worker: hands the job to the fork server, and lives as long as the fork does.

It runs as a script, once for each worker, so it imports only the standard library.
"""

import argparse
import ctypes
import importlib.util
import json
import os
import socket
import sys

SOCKET_NAME = "fork"
#: The variable that names the cluster's folder.
FOLDER = "VERL_COMPAT_CLUSTER"
#: In that folder. A node with a disk of its own has another folder mounted here, which `OWN_DISK` names.
DISK, OWN_DISK = "disk", "VERL_COMPAT_NODE_DISK"
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _ALL_PRIVATE = 0x1000, 0x44000


def enter_disk() -> None:
    """If the node has its own disk, mount it for this process and its children, and work in it."""
    if not (own := os.environ.get(OWN_DISK)):
        return
    libc, place = ctypes.CDLL(None, use_errno=True), os.path.join(os.environ[FOLDER], DISK)

    def check(status: int) -> None:
        if status:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    user, group = os.geteuid(), os.getegid()
    # Any user but root may mount only in a user namespace, and keeps the same ids there.
    check(libc.unshare(_NEW_MOUNTS | (_NEW_USERS if user else 0)))
    if user:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    # Otherwise the mount could show in other processes.
    check(libc.mount(None, b"/", None, ctypes.c_ulong(_ALL_PRIVATE), None))
    check(libc.mount(os.fsencode(own), os.fsencode(place), None, ctypes.c_ulong(_BIND), None))
    os.chdir(place)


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

    request = {
        "command": command[next(i for i, word in enumerate(command) if word.endswith(".py")) :],
        "environment": {**os.environ, **{name: os.path.expandvars(text) for name, text in variables.items()}},
    }
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(os.path.join(os.environ[FOLDER], SOCKET_NAME))
            socket.send_fds(connection, [b"."], [1, 2])
            connection.sendall(json.dumps(request).encode() + b"\n")
            if not connection.recv(1):
                return False
        except (ConnectionError, FileNotFoundError):
            return False
        connection.recv(1)
    return True


if __name__ == "__main__" and not run_forked(sys.argv[1:]):
    enter_disk()
    ray = importlib.util.find_spec("ray")
    assert ray and ray.origin
    script = os.path.join(os.path.dirname(ray.origin), "_private", "workers", "setup_worker.py")
    os.execv(sys.executable, [sys.executable, script, *sys.argv[1:]])
