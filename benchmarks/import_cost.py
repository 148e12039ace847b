"""CPU time of `import verl_compat; verl_compat.detect()` beside that of `import verl`, each in a new process."""

import statistics
import subprocess
import sys

PROGRAM = "import time; start = time.process_time(); {}; print(time.process_time() - start)"


def cpu_seconds(statement, runs):
    command = [sys.executable, "-W", "ignore", "-c", PROGRAM.format(statement)]
    return statistics.median(float(subprocess.check_output(command).split()[-1]) for _ in range(runs))


if __name__ == "__main__":
    ours = cpu_seconds("import verl_compat; verl_compat.detect()", runs=21)
    verl = cpu_seconds("import verl", runs=5)
    print(f"import and detect: {ours * 1000:.1f} ms\nimport verl: {verl * 1000:.0f} ms\nshare: {ours / verl:.2%}")
