"""Where Hydra puts the keys of each of the project's YAML files."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from verl_compat.catalog import RELEASES
from verl_compat.catalog.config_files import PACKAGE
from verl_compat.check.launch.configs import Configs, configs_of
from verl_compat.check.project import Project, once_per_project
from verl_compat.config.composition import Composition, VerlFolder
from verl_compat.errors import ConfigError

_HAS_DEFAULTS = re.compile(rb"^(?:\xef\xbb\xbf)?defaults:(?:[^\n]*\[|(?:\s|#[^\n]*\n)*-)", re.MULTILINE)


class Placement(NamedTuple):
    #: None if the file's own header decides.
    package: str | None
    composition: Composition


@once_per_project
def placements_of(project: Project) -> Placements:
    programs = (path for path, data in project.files("python").items() if b"hydra.main" in data)
    return Placements(configs_of(project), project.files("yaml"), programs)


class Placements:
    def __init__(self, configs: Configs, files: Mapping[Path, bytes], programs: Iterable[Path]) -> None:
        self._configs = configs
        self._files = files
        self.of: dict[Path, list[Placement]] = {}
        #: The primary configs that take in each file, or would if they composed.
        self.primaries: dict[Path, list[Path]] = {}
        named = {configs.primary_of(program, RELEASES[-1]) for program in programs}
        listing = (path for path, data in files.items() if path in named or _HAS_DEFAULTS.search(data))
        self._groups: set[Path] = set()
        self._by_folder: dict[Path, list[Path]] = {}
        for path in files:
            self._by_folder.setdefault(path.parent, []).append(path)
        for path in sorted(listing, key=lambda path: (path not in named, len(path.parts))):
            if path in named or path.parent not in self._groups:
                self._place(path)

    def compose(self, primary: Path, release: str) -> Composition:
        folders, _, _ = self._configs.search_path(
            (self._configs.folder(primary.parent),), primary.name, primary.parent, release
        )
        # With --config-dir, verl's entry point supplies its own folder.
        search = tuple(dict.fromkeys([*folders, VerlFolder(release)]))
        return self._configs.composition(search, primary.name.removesuffix(".yaml"), ())

    def _place(self, primary: Path) -> None:
        self.primaries.setdefault(primary, []).append(primary)
        for release in reversed(RELEASES):
            try:
                composition = self.compose(primary, release)
            except ConfigError:
                continue
            own = {part.file.place: part for part in composition.parts}
            for file, package, is_option in composition.parts:
                if isinstance(file.place, Path):
                    self.of.setdefault(file.place, []).append(Placement(package, composition))
                    self.primaries.setdefault(file.place, []).append(primary)
                    self._groups |= {file.place.parent} if is_option else set()
                    others = self._by_folder.get(file.place.parent, ()) if is_option else ()
                    # A file that names another class belongs with another backend.
                    kind = f"_target_: {file.values.get('_target_')}".encode()
                    for other in (other for other in others if other not in own):
                        if re.search(rb"(?m)^_target_:", self._files[other]) and kind not in self._files[other]:
                            continue
                        is_alike = file.values[PACKAGE] is None and b"@package" not in self._files[other]
                        self.of.setdefault(other, []).append(Placement(package if is_alike else None, composition))
            break
