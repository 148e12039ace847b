"""For `verl-compat check --from`: what `verl-compat run --from` would do with each finding, and with the project."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from verl_compat.adapter_paths import ADAPTED_MODULES
from verl_compat.aliases.contracts import LEGACY_MODULES
from verl_compat.catalog import KNOWN_RELEASES, span
from verl_compat.catalog.releases import read_ranges
from verl_compat.catalog.stored import api
from verl_compat.check.files import files_under
from verl_compat.check.findings import Finding
from verl_compat.check.launch.configs import Configs
from verl_compat.check.output import shown
from verl_compat.config.moves import spellings
from verl_compat.installed.source import ADAPTED
from verl_compat.kept_verl import fit
from verl_compat.launch import keep_command, obstacles, program_files

ABSORBS, LEAVES, DECIDES = "absorbs it", "leaves it", "decides at the start"
_ALWAYS_TRANSLATED = ("moved-key", "override-prefix", "search-path")
_ADAPTED_FILES = tuple(f"/{module.replace('.', '/')}.py" for module in ADAPTED_MODULES)


class Forecast:
    """For the newest of `releases`. It looks at each Python file that has a finding, and at what those import."""

    def __init__(self, findings: Sequence[Finding], source: str, releases: Iterable[str]) -> None:
        self._source, self._target = source, max(releases, key=KNOWN_RELEASES.index, default=source)
        self._findings = findings
        self._files = program_files.reachable({Path(one.path) for one in findings if one.path.suffix == ".py"})
        self._assessment = obstacles.assess(
            self._files, source, self._target, has_own_config=False, divides_losses=True
        )
        self._has_adapters = source in read_ranges(ADAPTED) and not api(self._target).find(LEGACY_MODULES[0])

    def of(self, finding: Finding) -> str | None:
        """None for a finding that is not about that release."""
        if self._target not in finding.fails_on:
            return None
        if obstacles.aliases_absorb(finding, self._target) or finding.path.as_posix().endswith(_ADAPTED_FILES):
            return ABSORBS
        if finding.path.suffix == ".py":
            is_kept = finding.rule in obstacles.CONFIG_RULES or obstacles.contracts_absorb(finding, self._source)
            return ABSORBS if is_kept and self._has_adapters and self._assessment.needs_contracts else LEAVES
        if finding.rule in _ALWAYS_TRANSLATED or (finding.rule == "inert-key" and spellings(finding.subject)):
            return ABSORBS
        # Whether such a setting is dropped depends on its value, and on the job's other settings.
        return DECIDES if finding.rule in obstacles.CONFIG_RULES else LEAVES

    def lines(self, paths: Sequence[Path] = (Path(),)) -> Iterator[str]:
        """What it would do with the project at `paths` as a whole."""
        if self._target == self._source or not self._files.trees:
            return
        start = f"On {self._target}, `verl-compat run --from {self._source}`"
        leaves_some = any(self.of(one) == LEAVES for one in self._findings if one.path.suffix == ".py")
        if not self._has_adapters:
            yield f"{start} gives import paths and overrides, and patches rllm and Trinity."
            yield f"It adapts other trainers from {span(read_ranges(ADAPTED))} to 0.8.0 and later."
        elif not self._assessment.needs_contracts:
            yield f"{start} gives this project import paths and overrides, and no older trainer."
        elif self._assessment.obstacles:
            yield f"{start} absorbs the findings in Python, except these. Fix them first:"
            yield from (f"  {obstacle}" for obstacle in self._assessment.obstacles)
        else:
            does = "can start the job, though it leaves some findings" if leaves_some else "absorbs every finding"
            yield f"{start} {does} in Python. It checks the config as the job starts."
        if leaves_some or self._assessment.obstacles:
            yield from self._with_keep(paths)

    def _with_keep(self, paths: Sequence[Path]) -> Iterator[str]:
        """The command has the first of the project's launch scripts that can run so."""
        found = (file for path in paths for file in (files_under(path.absolute(), []) if path.is_dir() else [path]))
        texts = {file: Configs().text_of(file) for file in found if file.suffix == ".sh"}
        scripts = {file: keep_command.settings_in(text) for file, text in texts.items() if "actor_rollout_ref." in text}
        served = [shown(file) for file, settings in scripts.items() if fit.can_serve(self._source, settings)]
        if served or not scripts:
            yield from filter(
                None, [keep_command.advice(self._source, self._target, paths, served[:1] or ["SCRIPT"], [])]
            )
