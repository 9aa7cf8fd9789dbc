"""How each library makes each call. A rank imports only the module of its own."""
