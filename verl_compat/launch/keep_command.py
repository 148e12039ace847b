"""The `verl-compat run --keep` command for a project that `--from` refuses."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from verl_compat.config.display import is_plain, may_show
from verl_compat.errors import VerlCompatError
from verl_compat.kept_verl import fit, folder

_SUBMODULE = re.compile(r"(?m)^\s*path\s*=\s*(.*?)\s*$")
_DECIDING = re.compile(rf"""({fit.ENGINE}|{fit.HYBRID})=["']?(\w+)""")
_OF_A_SECRET = re.compile(r"key|token|secret|passw|auth|cred|url|env_vars", re.IGNORECASE)


def advice(
    source: str, installed: str, places: Iterable[Path], program: Sequence[str], arguments: Sequence[str]
) -> str:
    """Empty unless these releases make a pair. `places` are files or folders of the project."""
    verl, release = next(_own_verls(places), (source, source))
    if not fit.is_pair(release or source, installed):
        return ""
    # This goes to logs, and a shell may have put an API key among the arguments.
    is_whole = all(map(_may_print, arguments))
    command = shlex.join(["verl-compat", "run", "--keep", verl, *program, *(arguments if is_whole else ())])
    start = "To keep the project's verl, and get only the newer vLLM, transformers and torch, run"
    return f"{start}{'' if is_whole else ' this with the same arguments'}: {command}"


def settings_in(text: str) -> dict[str, str]:
    """Those that decide whether a kept job can be served, from a command line or a script."""
    return dict(_DECIDING.findall(text))


def _may_print(word: str) -> bool:
    name, equals, value = word.lstrip("+~").partition("=")
    text = re.sub(r"""[][{}'"\s$;()&]""", "_", value if equals else name)
    if not word.isprintable() or (_OF_A_SECRET.search(name) and not may_show(name, text)):
        return False
    return is_plain(text) or os.path.exists(value if equals else name)


def _own_verls(places: Iterable[Path]) -> Iterator[tuple[str, str]]:
    """The folder and the release of each verl that the project brings. Its fork may be nothing like a release."""
    for root in dict.fromkeys(root for place in places for root in _roots(Path(os.path.abspath(place)))):
        submodules = []
        with suppress(OSError):
            submodules = [
                root / path for path in _SUBMODULE.findall((root / ".gitmodules").read_text("utf-8", "replace"))
            ]
        for path in (root, *submodules, *sorted(root.glob("*/verl"))):
            with suppress(VerlCompatError):
                if holder := folder.holder_of_verl(path):
                    yield _written(holder), folder.release_in(holder)
        # `--keep` says how to fill it, where the release would silently be another verl.
        yield from ((_written(path), "") for path in submodules if "verl" in path.name and folder.is_empty(path))


def _roots(place: Path) -> list[Path]:
    """From `place` up to the top of its repository, or else of the working directory."""
    around = [each for each in (place, *place.parents) if os.path.isdir(each)]
    top = next((each for each in around if os.path.exists(each / ".git")), Path.cwd())
    return around[: around.index(top) + 1] if top in around else around[:1]


def _written(path: Path) -> str:
    """With a leading `./`, so that it is taken for no option and no release."""
    inside = os.path.relpath(path)
    return str(path) if inside.startswith("..") else inside if inside == "." else f"./{inside}"
