"""`actorcomm bench`. Its ranks import this package too, so the commands are gathered in `app`."""
