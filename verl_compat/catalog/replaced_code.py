"""The methods of a kept verl that the installed verl's run in place of, and whether a fork has changed them.

``data/replaced_code.txt`` has a fingerprint of each version of them in verl's history.
"""

from __future__ import annotations

import ast
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from verl_compat.catalog.releases import DATA

FILE = DATA / "replaced_code.txt"
FOLDER = "workers/rollout/vllm_rollout"
MODULES = ("vllm_async_server.py", "vllm_rollout.py", "vllm_rollout_spmd.py", "utils.py")
#: The only class of `rollout.mode=sync`.
SYNC = "vLLMRollout."
_REPLACED = re.compile(
    r"(vLLMRollout|vLLMAsyncRollout|ServerAdapter)\.(resume|release|update_weights|_init_worker|_load_model)"
    r"|vLLMHttpServer(Base)?\.(launch_server|run_server|run_headless|_apply_quantization|_get_.*|_preprocess_.*)"
    r"|vLLMReplica\.launch_servers"
    r"|vLLMColocateWorkerExtension\..*"
)


def fingerprints(source: bytes) -> Iterator[tuple[str, str]]:
    """Each `Class.method`, with a digest that layout, comments and docstrings do not change."""
    for owner in (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)):
        for method in (node for node in owner.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)):
            if _REPLACED.fullmatch(name := f"{owner.name}.{method.name}"):
                body = method.body[ast.get_docstring(method) is not None :]
                yield name, hashlib.sha256(repr(_shape(body)).encode()).hexdigest()[:12]


def changed_in(package: Path) -> list[str]:
    """The replaced methods of this verl that are in no commit of verl's own."""
    known = set(FILE.read_text("utf-8").split())
    files = [file for name in MODULES if (file := package / FOLDER / name).is_file()]
    return [name for file in files for name, digest in fingerprints(file.read_bytes()) if digest not in known]


def _shape(node: object) -> object:
    """As `ast.dump`, whose text differs between Pythons in the fields that are empty."""
    if isinstance(node, ast.AST):
        return type(node).__name__, [_shape(value) for _, value in ast.iter_fields(node) if value not in (None, [])]
    return [*map(_shape, node)] if isinstance(node, list) else node
