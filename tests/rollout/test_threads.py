"""Ctrl-C gets out of a call that blocks inside an event loop, and lets the program end."""

import subprocess
import sys

PROGRAM = """
import asyncio, os, signal, threading
from verl_compat.rollout.threads import blocking

@blocking
def endless_rollout():
    os.kill(os.getpid(), signal.SIGINT)
    threading.Event().wait()

async def main():
    endless_rollout()

asyncio.run(main())
"""


def test_ctrl_c_ends_a_program_that_blocks_in_a_coroutine():
    ended = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=120)

    assert ended.stderr.endswith("KeyboardInterrupt\n")
