"""MATH's answer check, through math-verify."""

from typing import Any

_SECONDS = 5  # for each parse and comparison; SymPy takes for ever over a tower of powers


def score(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any) -> dict[str, float]:
    """1 if the response's final answer equals the ground truth, which is LaTeX, else 0."""
    from math_verify import parse, verify
    from math_verify.errors import TimeoutException

    truth = str(ground_truth)
    try:
        expected = parse(truth if "\\boxed" in truth else f"\\boxed{{{truth}}}", parsing_timeout=_SECONDS)
        given = parse(solution_str, parsing_timeout=_SECONDS, raise_on_error=True)
        return {"score": float(verify(expected, given, timeout_seconds=_SECONDS, raise_on_error=True)), "undecided": 0}
    except (TimeoutException, Exception):  # what a model writes can break SymPy in any way
        return {"score": 0.0, "undecided": 1}
