"""Each setting of verl's config that changes the maths of a step, with a value at which it shows."""

from __future__ import annotations

ACTOR, MODEL, CORRECTION = "actor_rollout_ref.actor", "actor_rollout_ref.model", "algorithm.rollout_correction"
#: Two steps of two mini-batches, so that an optimizer's settings show in the second, and clipping in both.
BASE = [
    "trainer.n_gpus_per_node=1",
    "trainer.total_training_steps=2",
    "critic.enable=null",
    f"{ACTOR}.use_kl_loss=false",
    f"{ACTOR}.entropy_coeff=0",
    *(f"{role}.optim.lr_warmup_steps=-1" for role in (ACTOR, "critic")),
]
_GAE, _KL, _KL_REWARD = "algorithm.adv_estimator=gae", f"{ACTOR}.use_kl_loss=true", "algorithm.use_kl_in_reward=true"
_LOSS, _BYPASS = f"{ACTOR}.policy_loss", f"{CORRECTION}.bypass_mode=true"
_REJECTING = f"{CORRECTION}.rollout_rs=token_k1 {CORRECTION}.rollout_rs_threshold='0.5_2.0'"
_ESTIMATORS = "grpo_vectorized grpo_passk reinforce_plus_plus_baseline rloo rloo_vectorized opo gpg"
_MODES = ("seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")

#: The overrides of each trial. The last ones are what it tries, and those before them turn that on.
TRIALS = [
    "",
    # Advantages and rewards.
    *(f"algorithm.adv_estimator={name}" for name in _ESTIMATORS.split()),
    "algorithm.adv_estimator=reinforce_plus_plus algorithm.gamma=0.8",
    "algorithm.norm_adv_by_std_in_grpo=false",
    f"{_KL_REWARD} algorithm.kl_ctrl.kl_coef=2 algorithm.kl_penalty=k3+",
    f"{_KL_REWARD} algorithm.kl_ctrl.kl_coef=1 algorithm.kl_ctrl.type=adaptive algorithm.kl_ctrl.horizon=8"
    " algorithm.kl_ctrl.target_kl=0.5",
    # The policy loss.
    *(f"{ACTOR}.loss_agg_mode={mode}" for mode in _MODES),
    *(f"{_LOSS}.loss_mode={name}" for name in ("gspo", "gpg", "geo_mean")),
    f"{_LOSS}.loss_mode=kl_cov {_LOSS}.kl_cov_ratio=0.3 {_LOSS}.ppo_kl_coef=0.5 {_BYPASS}",
    f"{_LOSS}.loss_mode=clip_cov {_LOSS}.clip_cov_ratio=0.5 {_LOSS}.clip_cov_lb=0.2 {_LOSS}.clip_cov_ub=9 {_BYPASS}",
    # The rollout's log-probs put the ratios well inside or well outside these bounds.
    f"{_BYPASS} {ACTOR}.clip_ratio_low=0.55 {ACTOR}.clip_ratio_high=1.4 {ACTOR}.clip_ratio_c=2.5",
    f"{_BYPASS} {ACTOR}.clip_ratio_low=null {ACTOR}.clip_ratio_high=null {ACTOR}.clip_ratio=0.6",
    f"{ACTOR}.entropy_coeff=0.5",
    *(f"{_KL} {ACTOR}.kl_loss_coef=2 {ACTOR}.kl_loss_type={kind}" for kind in ("k1", "low_var_kl", "k3+")),
    "actor_rollout_ref.rollout.temperature=0.6",
    # Rollout correction.
    f"{CORRECTION}.rollout_is=token {CORRECTION}.rollout_is_threshold=1.5",
    f"{CORRECTION}.rollout_is=sequence {CORRECTION}.rollout_is_batch_normalize=true",
    _REJECTING,
    f"{_BYPASS} {ACTOR}.ppo_mini_batch_size=4",
    f"{_BYPASS} {_REJECTING}",
    f"{_BYPASS} {CORRECTION}.rollout_is=token {CORRECTION}.loss_type=reinforce",
    # Batches.
    f"{ACTOR}.ppo_epochs=2",
    f"{ACTOR}.shuffle=true",
    f"{ACTOR}.use_dynamic_bsz=true {ACTOR}.ppo_max_token_len_per_gpu=100",
    "data.seed=7",
    "data.train_max_samples=12",
    "data.train_batch_size=6 actor_rollout_ref.rollout.n=2",
    "trainer.n_gpus_per_node=2",
    "trainer.n_gpus_per_node=2 trainer.balance_batch=false",
    # The optimizer and the model.
    f"{ACTOR}.optim.optimizer=SGD {ACTOR}.optim.lr=0.3 {ACTOR}.grad_clip=0.1",
    f"{ACTOR}.optim.betas=[0.1,0.5]",
    f"{ACTOR}.optim.weight_decay=50",
    f"{ACTOR}.optim.override_optimizer_config={{eps:0.01}}",
    f"{ACTOR}.optim.lr_warmup_steps=2",
    f"{ACTOR}.optim.lr_warmup_steps_ratio=0.5",
    f"{ACTOR}.optim.lr_scheduler_type=cosine {ACTOR}.optim.min_lr_ratio=0.2 {ACTOR}.optim.num_cycles=0.3",
    f"{ACTOR}.optim.warmup_style=cosine",
    f"{MODEL}.use_remove_padding=false",
    f"+{MODEL}.override_config.rms_norm_eps=0.01",
    # The critic.
    _GAE,
    f"{_GAE} algorithm.gamma=0.9 algorithm.lam=0.7",
    f"{_GAE} critic.cliprange_value=0.01",
    f"{_GAE} critic.loss_agg_mode=seq-mean-token-sum-norm",
    f"{_GAE} critic.ppo_epochs=2 critic.ppo_mini_batch_size=4",
    f"{_GAE} critic.use_dynamic_bsz=true critic.ppo_max_token_len_per_gpu=100",
    f"{_GAE} critic.optim.optimizer=SGD critic.optim.lr=0.3 critic.grad_clip=0.1",
    f"{_GAE} critic.optim.betas=[0.1,0.5] critic.optim.weight_decay=50",
    f"{_GAE} critic.optim.lr_scheduler_type=cosine critic.optim.min_lr_ratio=0.2 critic.optim.lr_warmup_steps=1",
    f"{_GAE} trainer.critic_warmup=2",
    f"{_GAE} algorithm.use_pf_ppo=true",
]

#: The keys of the trained sections that no trial sets, by the reason. A test checks that none is left out.
NOT_TRIED = {
    "They change speed or memory, and not the result": (
        r"fsdp|profiler|checkpoint|_target_|entropy_from_logits|use_torch_compile|use_fused_kernels|ulysses"
        r"|forward_m|use_remove_padding|strategy|rollout_n"
    ),
    "They are the same code for the critic as for the actor, or another name of a key that is tried": (
        r"critic\.(optim\.|shuffle|ppo_micro)|optim\.(clip_grad|total_training_steps|optimizer_impl)"
    ),
    "verl's legacy workers reject it, and we refuse it for the engine workers": r"actor\.ppo_micro_batch_size$",
    "They name a model, or draw random weights or rows": r"critic\.model|freeze_vision_tower|algorithm\.pf_ppo",
}
