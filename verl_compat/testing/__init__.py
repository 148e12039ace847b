"""Run real verl on a machine without a GPU. Importing this loads no verl, torch, Ray or pytest."""

from verl_compat.testing.cluster import ClusterError, CpuCluster, cpu_cluster
from verl_compat.testing.job import model_folder, tiny_job, tiny_overrides, tiny_prompts

__all__ = ["ClusterError", "CpuCluster", "cpu_cluster", "model_folder", "tiny_job", "tiny_overrides", "tiny_prompts"]
