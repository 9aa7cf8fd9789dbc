"""How payloads move between the members of one view. `base` defines the interface."""
