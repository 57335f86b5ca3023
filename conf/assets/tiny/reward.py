"""The toy task: given "big red cat", answer with the colour and nothing else."""


def score(data_source: str, solution_str: str, ground_truth: str, extra_info: dict) -> float:
    words = solution_str.split()
    return words.count(ground_truth) / max(len(words), 1)
