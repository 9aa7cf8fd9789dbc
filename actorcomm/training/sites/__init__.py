"""Training where each site has its own data: local SGD and federated averaging."""
