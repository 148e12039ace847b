"""MkDocs hooks for what the site has beyond docs/: the root's pages, the generated lists, and the linked files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

import click
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

import patch_list
from verl_compat.catalog.stable_names import STABLE_NAMES, is_ours
from verl_compat.cli import main

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}
RELATIVE_LINK = re.compile(r"(?<=\]\()(?!https://)[^)#\s]+")
#: The rest of the page tells readers of the repository where to find the list.
GENERATED = re.compile(r"<!-- on the site: (\w+) -->.*", re.DOTALL)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {DOCS / file.src_uri: file.src_uri for file in files.documentation_pages()}
    pages |= {ROOT / name: uri for name, uri in ROOT_PAGES.items()}
    for path, uri in pages.items():
        text = GENERATED.sub(lambda mark: LISTS[mark[1]](), _with_site_links(path, files, config))
        if on_disk := files.get_file_from_path(uri):
            files.remove(on_disk)
        files.append(File.generated(config, uri, content=text))
    return files


def _with_site_links(page: Path, files: Files, config: MkDocsConfig) -> str:
    """A link to a file of the repository leads to a page that shows it, so the site needs no repository host."""

    def uri_of(link: re.Match[str]) -> str:
        target = (page.parent / link[0]).resolve()
        if target.is_relative_to(DOCS) or not target.exists():
            return os.path.relpath(target, DOCS)
        name = target.relative_to(ROOT).as_posix()
        uri = ROOT_PAGES.get(name, f"files/{name.lstrip('.')}.md")
        if name not in ROOT_PAGES and not files.get_file_from_path(uri):
            files.append(File.generated(config, uri, content=_listing(target), inclusion=InclusionLevel.NOT_IN_NAV))
        return uri

    return RELATIVE_LINK.sub(uri_of, page.read_text("utf-8"))


def _listing(path: Path) -> str:
    inside = (file for file in sorted(path.rglob("*.py")) if not re.search(r"(^|/)\.", str(file.relative_to(path))))
    blocks = ["---\nsearch: {exclude: true}\n---", f"# {path.relative_to(ROOT)}"]
    for file in inside if path.is_dir() else [path]:
        blocks += [f"## {file.relative_to(path)}"] if path.is_dir() else []
        blocks.append(f"````{file.suffix[1:]}\n{file.read_text('utf-8')}````")
    return "\n\n".join(blocks)


def api_reference() -> str:
    return "\n\n".join([*_public_objects(), "## Commands", *_help_texts()])


def _public_objects() -> Iterator[str]:
    """The snapshot that guards the interface says what is public. verl documents its own objects."""
    lines = (ROOT / "tests/data/public_interface.txt").read_text("utf-8").splitlines()
    paths = [line.partition("(")[0] for line in lines if line.startswith("verl_compat")]
    of_verl = {f"verl_compat.{name}" for name, places in STABLE_NAMES.items() if not is_ours(places[0])}
    modules: dict[str, list[str]] = {}
    for path in paths:
        if (parent := path.rpartition(".")[0]) not in paths and path not in of_verl:
            modules.setdefault(parent, []).append(path)
    for module, members in modules.items():
        yield f"## {module}"
        for path in members:
            init = f"{path}.__init__" in paths
            yield f"::: {path}\n    options: {{filters: ['!^_'], merge_init_into_class: {init}}}"


def _help_texts() -> Iterator[str]:
    root = click.Context(main, info_name="verl-compat", **main.context_settings)
    for name in main.list_commands(root):
        if command := main.get_command(root, name):
            yield f"### verl-compat {name}\n\n```text\n{command.get_help(click.Context(command, root, name))}\n```"


LISTS = {"api": api_reference, "patches": patch_list.generate}
