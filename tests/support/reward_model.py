"""Reward models with the shape and the tokenizer of a policy."""


def write_reward_model(policy, folder):
    """It gives every response 2.5."""
    import torch
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    model = AutoModelForTokenClassification.from_pretrained(policy, num_labels=1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(1 if "embed" in name or "norm" in name else 0)
        model.score.weight.fill_(2.5 / model.config.hidden_size)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(policy).save_pretrained(folder)


def write_random_reward_model(policy, folder):
    """vLLM can serve it, and its scores differ widely."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(policy, num_labels=1)
    torch.nn.init.normal_(model.score.weight)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(policy).save_pretrained(folder)


def assert_raw_scores(steps):
    """For the metrics of a job that the random model has scored."""
    ranges = [(step["critic/score/min"], step["critic/score/max"]) for step in steps]
    # A model that sleeps has no weights, and gives every response the same score.
    assert all(most > least + 0.1 for least, most in ranges), ranges
    assert any(least < 0 or most > 1 for least, most in ranges), f"these may be probabilities: {ranges}"
