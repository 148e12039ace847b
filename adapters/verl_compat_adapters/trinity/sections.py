"""The sections of `veRLConfig`. Names and defaults are Trinity-RFT 0.2.0's, which follow verl 0.4."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Data:
    train_batch_size: int = 1024


@dataclass
class WrapPolicy:
    min_num_params: int = 0


@dataclass
class FSDPConfig:
    wrap_policy: WrapPolicy = field(default_factory=WrapPolicy)
    min_num_params: int = 0
    param_offload: bool = False
    optimizer_offload: bool = False
    fsdp_size: int = -1


@dataclass
class Optim:
    lr: float = 1e-6
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    total_training_steps: int = -1
    warmup_style: str = "constant"
    lr_warmup_steps: int = -1
    lr_warmup_steps_ratio: float = 0.0
    min_lr_ratio: float | None = 0.0


@dataclass
class Checkpoint:
    contents: list[str] = field(default_factory=lambda: ["model", "hf_model", "optimizer", "extra"])


@dataclass
class _Model:
    path: str = ""
    external_lib: str | None = None
    use_remove_padding: bool = False


@dataclass
class _TrainedModel(_Model):
    override_config: dict[str, Any] = field(default_factory=dict)
    enable_gradient_checkpointing: bool = True


@dataclass
class ActorModel(_TrainedModel):
    use_fused_kernels: bool = False


@dataclass
class CriticModel(_TrainedModel):
    tokenizer_path: str = ""
    fsdp_config: FSDPConfig = field(default_factory=FSDPConfig)


@dataclass
class ScoringModel(_Model):
    input_tokenizer: str | None = None
    fsdp_config: FSDPConfig = field(default_factory=FSDPConfig)


@dataclass
class _Role:
    strategy: str = "fsdp"
    use_dynamic_bsz: bool = False
    ulysses_sequence_parallel_size: int = 1


@dataclass
class _TrainedRole(_Role):
    optim: Optim = field(default_factory=Optim)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    ppo_micro_batch_size: int | None = None
    ppo_micro_batch_size_per_gpu: int = 1
    shuffle: bool = False
    loss_agg_mode: str = "token-mean"


@dataclass
class Actor(_TrainedRole):
    fsdp_config: FSDPConfig = field(default_factory=FSDPConfig)
    ppo_mini_batch_size: int = 256
    ppo_max_token_len_per_gpu: int = 16384
    ppo_epochs: int = 1
    grad_clip: float = 1.0
    clip_ratio: float = 0.2
    entropy_coeff: float = 0.001
    use_kl_loss: bool = False
    kl_loss_coef: float = 0.001
    kl_loss_type: str = "low_var_kl"


@dataclass
class Critic(_TrainedRole):
    model: CriticModel = field(default_factory=CriticModel)
    ppo_mini_batch_size: int = 0
    ppo_max_token_len_per_gpu: int = 0
    ppo_epochs: int = 0
    grad_clip: float = 0.0
    cliprange_value: float = 0.0
    rollout_n: int = 1
    forward_micro_batch_size: int | None = None
    forward_micro_batch_size_per_gpu: int | None = None
    forward_max_token_len_per_gpu: int = 0


@dataclass
class RewardModel(_Role):
    enable: bool = False
    model: ScoringModel = field(default_factory=ScoringModel)
    reward_manager: str = "naive"
    max_length: int | None = None
    micro_batch_size_per_gpu: int = 1
    forward_max_token_len_per_gpu: int = 0


@dataclass
class _LogProbs:
    log_prob_micro_batch_size: int | None = None
    log_prob_micro_batch_size_per_gpu: int = 1


@dataclass
class Ref(_LogProbs):
    fsdp_config: FSDPConfig = field(default_factory=FSDPConfig)
    log_prob_use_dynamic_bsz: bool = False
    log_prob_max_token_len_per_gpu: int = 0
    ulysses_sequence_parallel_size: int = 1


@dataclass
class ValKwargs:
    do_sample: bool = False


@dataclass
class MultiTurn:
    enable: bool = False


@dataclass
class Rollout(_LogProbs):
    n: int = 1
    temperature: float = 1.0
    val_kwargs: ValKwargs = field(default_factory=ValKwargs)
    multi_turn: MultiTurn = field(default_factory=MultiTurn)


@dataclass
class ActorRolloutRef:
    hybrid_engine: bool = True
    model: ActorModel = field(default_factory=ActorModel)
    actor: Actor = field(default_factory=Actor)
    ref: Ref = field(default_factory=Ref)
    rollout: Rollout = field(default_factory=Rollout)
    explorer_name: str = "explorer"
    synchronizer: Any = None


@dataclass
class CustomRewardFunction:
    path: str | None = None
    name: str = "compute_score"


@dataclass
class KLControl:
    type: str = "fixed"
    kl_coef: float = 0.001
    target_kl: float = 0.1
    horizon: float = 10000


@dataclass
class Algorithm:
    adv_estimator: str = "gae"
    gamma: float = 1.0
    lam: float = 1.0
    norm_adv_by_std_in_grpo: bool = True
    use_kl_in_reward: bool = False
    kl_penalty: str = "kl"
    kl_ctrl: KLControl = field(default_factory=KLControl)


@dataclass
class Trainer:
    project_name: str = ""
    experiment_name: str = ""
    logger: list[str] = field(default_factory=list)
    nnodes: int = 0
    n_gpus_per_node: int = 0

    total_epochs: int = 30
    total_training_steps: int | None = None
    balance_batch: bool = True
    critic_warmup: int = 0

    val_before_train: bool = False
    test_freq: int = 0
    val_generations_to_log_to_wandb: int = 0

    save_freq: int = 0
    default_local_dir: str = ""
    default_hdfs_dir: str | None = None
    max_actor_ckpt_to_keep: int | None = None
    max_critic_ckpt_to_keep: int | None = None
    remove_previous_ckpt_in_save: bool = False
    resume_mode: str = "auto"
    resume_from_path: str = ""
    del_local_ckpt_after_load: bool = False

    # Trinity's own.
    training_rollout_mode: str = "parallel"
    enable_exp_buffer: bool = True
    sync_freq: int = 0
    sft_warmup_steps: int = 0
