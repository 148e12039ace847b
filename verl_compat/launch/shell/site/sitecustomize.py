"""Python imports this as it starts, since a launch script, or a job that keeps its verl, has it on PYTHONPATH."""

import os
import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec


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


class AwaitsKeptVerl:
    """Most Pythons that a job starts, such as a reward's sandbox, never import verl, and must stay quick."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if path or not name.startswith(("verl", "recipe")) or name == "verl_compat" or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        if "VERL_COMPAT_KEPT" in os.environ and find_spec("verl_compat"):
            from verl_compat.kept_verl.start import install

            install()
        return find_spec(name)


def _run_the_hidden_one() -> None:
    # Ray's workers get this file as a package, and may have both forms. So each looks only further on.
    here = os.path.abspath(__file__).rpartition(os.sep + "sitecustomize")[0]
    entries = [os.path.abspath(entry) for entry in sys.path]
    spec = PathFinder.find_spec("sitecustomize", entries[entries.index(here) + 1 :])
    if spec and spec.origin:
        runpy.run_path(spec.origin, run_name="sitecustomize")


if "VERL_COMPAT_SCRIPT" in os.environ:
    try:
        _take_over()
    except Exception as error:
        # Python would only print the error, and start the job as it is.
        print("verl-compat: Not started.", error, file=sys.stderr, flush=True)
        os._exit(2)
if "VERL_COMPAT_KEPT" in os.environ:
    sys.meta_path.insert(0, AwaitsKeptVerl())
_run_the_hidden_one()
