"""`actorcomm bench codecs`."""
