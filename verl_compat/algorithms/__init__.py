"""Advantage estimators and policy losses that are written once; see docs/algorithms.md."""

from verl_compat.algorithms.registry import register_advantage, register_policy_loss

__all__ = ["register_advantage", "register_policy_loss"]
