"""The chances of passing in k tries, for a case with so many passes in so many repeats."""

from math import comb


def pass_at_k(passes: int, repeats: int, k: int) -> float:
    """The chance that at least one of k tries passes."""
    return 1 - comb(repeats - passes, k) / comb(repeats, k)


def pass_hat_k(passes: int, repeats: int, k: int) -> float:
    """The chance that all of k tries pass."""
    return comb(passes, k) / comb(repeats, k)
