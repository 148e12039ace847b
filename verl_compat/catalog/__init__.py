"""What each verl release holds, as read from its wheel, and what became of the things that went away."""

from verl_compat.catalog.releases import KNOWN_RELEASES, RELEASES, parse_release, span

__all__ = ["KNOWN_RELEASES", "RELEASES", "parse_release", "span"]
