"""The `jaxcp` command."""

from jaxcp.cli.app import main

__all__ = ["main"]
