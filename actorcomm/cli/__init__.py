"""The `actorcomm` command."""
