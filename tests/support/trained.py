"""Runs a job, reads its console log, and judges its three steps."""

import re
import subprocess

#: One missed sync gives about 5e-3.
GAP = 1e-3


def run_job(command, cluster, folder):
    """Its output is the console's, without the prefix that Ray gives a worker's lines."""
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-6000:]
    result.stdout = re.sub(r"(?m)^\S*\(\S* ?pid=\d+[^)]*\)\S* ", "", result.stdout)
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
