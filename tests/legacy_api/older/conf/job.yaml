hydra:
  searchpath: [file://verl/trainer/config]

defaults: [ppo_trainer, _self_]

mine:
  bonus: 2.0
