"""The control plane: authenticated ZeroMQ links between a node and its ranks, and liveness."""
