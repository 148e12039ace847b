"""Settles a job's config before anything starts."""
