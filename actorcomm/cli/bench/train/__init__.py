"""`actorcomm bench train`: the trainer beside DDP, under kills, and with a slow rank."""
