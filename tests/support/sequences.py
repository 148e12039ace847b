"""A batch for `Workers` with no rollout, and what transformers alone computes for it."""


def random_batch():
    """16 rows with prompts of several lengths, so that a rank's slice of a packed batch starts inside a row."""
    import torch
    from verl import DataProto

    tokens = torch.randint(256, (16, 24), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(24) >= torch.arange(16)[:, None] ** 2 % 11).long()
    return DataProto.from_dict(
        {
            "input_ids": tokens,
            "responses": tokens[:, -12:],
            "attention_mask": mask,
            "response_mask": mask[:, -12:],
            "position_ids": (mask.cumsum(-1) - 1).clamp(min=0),
            "advantages": torch.ones(16, 12),
            "returns": torch.ones(16, 12),
        }
    )


def plain_log_probs(config, batch):
    import torch
    from transformers import AutoModelForCausalLM

    model, rows = AutoModelForCausalLM.from_pretrained(config.actor_rollout_ref.model.path), batch.batch
    with torch.no_grad():
        logits = model(**{key: rows[key] for key in ("input_ids", "attention_mask", "position_ids")}).logits
    return logits[:, -13:-1].log_softmax(-1).gather(-1, rows["responses"][..., None])[..., 0]


def log_probs(workers, batch):
    return workers.log_probs(batch).batch["old_log_probs"]
