"""Operations: their order, their commit, and what becomes of them when the view changes."""
