"""A reward model that gives every response 2.5."""


def write_reward_model(policy, folder):
    import torch
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    model = AutoModelForTokenClassification.from_pretrained(policy, num_labels=1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(1 if "embed" in name or "norm" in name else 0)
        model.score.weight.fill_(2.5 / model.config.hidden_size)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(policy).save_pretrained(folder)
