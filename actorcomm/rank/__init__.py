"""Assembles a rank: its supervision tree, `connect()` and the `Communicator`."""
