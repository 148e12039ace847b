"""Runs a job, reads its console log, and judges its three steps."""

import os
import re
import subprocess

#: One missed sync gives about 5e-3.
GAP = 1e-3


def run_job(command, cluster, folder):
    """The workers' output comes from their log files, since a driver may end before Ray has sent it the last lines."""
    earlier, variables = set(cluster.logs.glob("worker*.out")), {**os.environ, "RAY_LOG_TO_DRIVER": "0"}
    result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-6000:]
    result.stdout += "".join(log.read_text() for log in set(cluster.logs.glob("worker*.out")) - earlier)
    return result


def logged(text, name):
    return [float(value) for value in re.findall(rf"[ ']{name}(?::|': )(?:np\.float\d+\()?([-\d.e]+)", text)]


def assert_trained(norms, kl_losses, gaps, most=GAP):
    """`gaps` are between the served probabilities and the trained ones."""
    print(norms, kl_losses, gaps)
    assert len(norms) == len(gaps) == 3
    assert min(norms) > 0
    assert kl_losses[0] < 1e-4 < kl_losses[-1]
    assert max(gaps) < most
