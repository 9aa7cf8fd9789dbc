"""`actorcomm bench scaling`."""
