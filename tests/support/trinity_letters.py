"""A user's reward for Trinity."""

from trinity.common.rewards.reward_fn import RewardFn


class ShareOfLetters(RewardFn):
    def __init__(self, **_):
        pass

    def __call__(self, response, **_):
        return {"letters": sum(symbol.isascii() and symbol.isalpha() for symbol in response) / max(len(response), 1)}
