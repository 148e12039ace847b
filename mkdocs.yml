site_name: verl_compat
strict: true
use_directory_urls: false  # so that the site also opens from files

nav:
  - Home: index.md
  - quickstart.md
  - Guides:
      - upgrading.md
      - keep.md
      - numbers.md
      - algorithms.md
      - agents.md
      - sft.md
      - export.md
      - testing.md
  - Reference:
      - config.md
      - trainer.md
      - rollout.md
      - checkpoints.md
      - failures.md
      - engines.md
      - checker.md
      - imports.md
      - api.md
  - Adapters:
      - trinity-and-rllm.md
      - wpi.md
      - timeslice.md
  - About:
      - compatibility.md
      - runs.md
      - benchmarks.md
      - CHANGELOG.md
  - Contributing:
      - CONTRIBUTING.md
      - architecture.md
      - development.md
      - patches.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

hooks: [matrix/site_pages.py]
extra_javascript: [search.js]

theme:
  name: material
  font: false  # no request to a font server
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search:
      separator: '[\s\-.,:=()\[\]"]+'  # also at dots, so that the end of a config key is found
  - mkdocstrings:
      handlers:
        python:
          paths: [., adapters]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_if_no_docstring: true
            show_labels: false
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            members_order: source
            group_by_category: false
