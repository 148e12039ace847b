"""Checks that doctor's pip line fixes the install that it runs in, which must start out broken."""

import json
import shlex
import subprocess
import sys

if __name__ == "__main__":
    doctor = [sys.executable, "-m", "verl_compat", "doctor"]
    report = json.loads(subprocess.run([*doctor, "--json"], stdout=subprocess.PIPE).stdout)
    if not report["faults"]:
        sys.exit("doctor found no fault in a plain install")
    print(*(fault["problem"] for fault in report["faults"]), report["fix"], sep="\n", flush=True)
    subprocess.run([*shlex.split(report["fix"]), "--quiet"], check=True)
    sys.exit(subprocess.run(doctor).returncode)
