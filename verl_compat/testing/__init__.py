"""Run real verl on a machine without a GPU. Importing this loads no verl, torch, Ray or pytest."""

from verl_compat.testing.cluster import ClusterError, CpuCluster, cpu_cluster
from verl_compat.testing.curves import following, plot_runs, read_curve
from verl_compat.testing.job import model_folder, tiny_job, tiny_overrides, tiny_prompts
from verl_compat.testing.parity.comparison import Comparison, compare_runs
from verl_compat.testing.parity.recording import record_run, untamed_job

__all__ = [
    "ClusterError",
    "Comparison",
    "CpuCluster",
    "compare_runs",
    "cpu_cluster",
    "following",
    "model_folder",
    "plot_runs",
    "read_curve",
    "record_run",
    "tiny_job",
    "tiny_overrides",
    "tiny_prompts",
    "untamed_job",
]
