"""``verl-compat wpi-driver``, which the adapter defines."""

from pkgutil import resolve_name

command = resolve_name("verl_compat_adapters.wpi.command:command")
