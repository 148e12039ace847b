"""The tiny job's reward. verl loads this file by its path."""


def compute_score(solution_str: str, **_: object) -> float:
    """The share of the response that is ASCII letters: about 0.3 at first, and quick to learn."""
    return sum(symbol.isascii() and symbol.isalpha() for symbol in solution_str) / max(len(solution_str), 1)
