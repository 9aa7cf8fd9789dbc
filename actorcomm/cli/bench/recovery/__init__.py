"""`actorcomm bench recovery`: how long a fault stalls the survivors."""
