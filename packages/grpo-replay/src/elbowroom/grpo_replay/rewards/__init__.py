"""Ready-made reward functions. Bind their options with `functools.partial`."""

from .builtin import exact_match, length, math_answer, numeric_answer, regex_format

__all__ = ["exact_match", "length", "math_answer", "numeric_answer", "regex_format"]
