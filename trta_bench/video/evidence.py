"""When a person's answers are enough, however they choose to stop.

A gambler stakes a share of their money on one model at each answer. If that model is not better,
the game is at best fair, so the money reaches 20 times its start at most 1 time in 20 (Ville's
inequality).
"""

import math

STAKES = (0.2, 0.4, 0.6, 0.8)
ENOUGH = 20


def evidence(wins: int, losses: int, ties: int = 0, edge: float = 0.0) -> float:
    """That a model's edge (its share of wins, less its share of losses) exceeds `edge`."""
    total = 0.0
    for stake in STAKES:
        win, loss, tie = (1 + stake * (result - edge) / (1 + edge) for result in (1, -1, 0))
        logarithm = wins * math.log(win) + losses * math.log(loss) + ties * math.log(tie)
        total += math.exp(min(logarithm, 700))  # a float holds no more
    return total / len(STAKES)


def lowest_edge(wins: int, losses: int, ties: int) -> float:
    """The true edge is lower at most 1 time in 20. It is above 0 just when the model is better."""
    low, high = -1.0, 1.0
    for _ in range(30):
        middle = (low + high) / 2
        if evidence(wins, losses, ties, middle) >= ENOUGH:
            low = middle
        else:
            high = middle
    return low


def interval(wins: int, losses: int, ties: int) -> tuple[float, float]:
    """Holds the true edge at least 9 times in 10."""
    return lowest_edge(wins, losses, ties), -lowest_edge(losses, wins, ties)
