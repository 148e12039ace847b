"""An engine that is killed half way through a sync. Its process is given ``pipe`` and ``engine``."""

import asyncio
import os
import signal

import torch

from verl_compat_adapters.wpi.settings import Settings


def weights():
    for n in range(40):
        if n == 20:
            os.kill(os.getpid(), signal.SIGKILL)
        yield f"w{n}", torch.full([100_000], float(n))


async def receive(engine):
    async for name, _ in engine.receive_weights():
        if name == "w20":
            os.kill(os.getpid(), signal.SIGKILL)


def main(pipe, engine):
    Settings.settle_seconds = 0.1
    pipe.send(engine.prepare())
    engine.init_process_group(**pipe.recv())
    asyncio.run(engine.send_weights(weights()) if engine.is_master else receive(engine))


if __name__ == "<run_path>":
    main(globals()["pipe"], globals()["engine"])
