"""The whole project: a reward."""


def reward(solution_str, **_):
    return 1 + 1 / (1 + len(set(solution_str)))
