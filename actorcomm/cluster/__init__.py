"""The control plane: authenticated ZeroMQ links among nodes and their ranks, and liveness."""
