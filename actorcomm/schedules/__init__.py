"""Collectives as data: lists of instructions that a transport runs. No clock, socket or await."""
