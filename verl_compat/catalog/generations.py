"""The releases of each API generation, for code that judges a release that need not be installed."""

#: Both kinds of worker are in 0.7.0 and 0.7.1, where `trainer.use_legacy_worker_impl` chooses.
LEGACY_WORKERS = "-0.7.1"
ENGINE_WORKERS = "0.7.0-"
#: The reward's keys are under `reward`. The old ones remain as nulls that nothing reads.
REWARD_SECTION = "0.7.1-"
