"""Training steps that count each sample exactly once, whichever ranks die."""
