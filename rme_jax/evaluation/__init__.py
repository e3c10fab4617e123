"""Scores, pictures, and the comparison of models on identical samples."""

from rme_jax.evaluation.comparison import Result, evaluate
from rme_jax.evaluation.tables import format_table

__all__ = ["Result", "evaluate", "format_table"]
