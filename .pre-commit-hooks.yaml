# Whole projects only: a file's findings depend on the keys and workers that the other files define.
- id: verl-compat-check
  name: verl-compat check
  description: Say which line breaks on which verl release.
  entry: verl-compat check
  language: python
  files: &checked '\.(py|sh|bash|slurm|sbatch|ya?ml|patch|diff|toml)$'
  pass_filenames: false

- id: verl-compat-fix
  name: verl-compat fix
  description: Rewrite the verl imports and config keys that have a certain replacement.
  entry: verl-compat fix
  language: python
  files: *checked
  pass_filenames: false
