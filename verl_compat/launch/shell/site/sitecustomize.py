"""Python imports this as it starts, since a launch script has this folder on its PYTHONPATH."""

import os
import runpy
import sys
from importlib.machinery import PathFinder


def _take_over() -> None:
    try:
        from verl_compat.launch.shell import interception
    except (ImportError, SyntaxError):
        # Another environment's Python. It may be the script's helper, but it must not train unseen.
        if any(
            word.startswith("verl.") or "actor_rollout_ref." in word for word in getattr(sys, "orig_argv", sys.argv)
        ):
            raise RuntimeError(f"{sys.executable} has no verl_compat. Install it there.") from None
    else:
        interception.take_over()


def _run_the_hidden_one() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    spec = PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if os.path.abspath(entry) != here])
    if spec and spec.origin:
        runpy.run_path(spec.origin, run_name="sitecustomize")


if "VERL_COMPAT_SCRIPT" in os.environ:
    try:
        _take_over()
    except Exception as error:
        # Python would only print the error, and start the job as it is.
        print("verl-compat: Not started.", error, file=sys.stderr, flush=True)
        os._exit(2)
_run_the_hidden_one()
