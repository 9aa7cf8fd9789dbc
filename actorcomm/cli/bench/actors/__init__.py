"""`actorcomm bench actors`. Each library has a module here, and a process of its own."""
