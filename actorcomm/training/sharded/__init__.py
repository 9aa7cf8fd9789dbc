"""Training where no rank holds all the state: ZeRO, and what a mesh shares with it."""
