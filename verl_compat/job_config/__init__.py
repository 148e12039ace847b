"""Settles a job's config before anything starts. Later code reads it, and adds only what a running job can know.

`run` comes in through `modes.for_mode`, and `Workers` and `Rollout` through `settling.checked_copy`. Both call
`settling.settle`.
"""
