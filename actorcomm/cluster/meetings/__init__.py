"""How the ranks of another launcher find each other, for as long as it takes to start nodes."""
