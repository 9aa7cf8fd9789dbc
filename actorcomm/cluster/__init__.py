"""Authenticated ZeroMQ links among nodes and their ranks, liveness, and actors across nodes."""
