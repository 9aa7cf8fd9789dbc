"""`actorcomm bench train`: the trainer beside torch's own, disturbed, and sharded."""
