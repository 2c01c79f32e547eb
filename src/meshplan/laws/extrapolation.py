"""Saying when an answer lies far outside the runs that a law was fitted to."""

from meshplan.formatting import count
from meshplan.spec.law import Law

# How many times past the data counts as far. Chinchilla itself was 4.4 times the size and tokens of its
# largest trial runs. A law's shape is least sure off the ratios that it saw, so these get less room.
_FAR = {"params": 10, "tokens": 10, "tokens_per_param": 2}
_WORDS = {"params": "parameters", "tokens": "tokens", "tokens_per_param": "tokens a parameter"}


def extrapolation(law: Law, params: float, tokens: float) -> str | None:
    if law.fitted_on is None:
        return None
    beyond = []
    for key, value in {"params": params, "tokens": tokens, "tokens_per_param": tokens / params}.items():
        least, most = getattr(law.fitted_on, key)
        if value > most * _FAR[key]:
            beyond.append(f"{count(value)} {_WORDS[key]} is {count(value / most)}× the most in its runs")
        elif value < least / _FAR[key]:
            beyond.append(
                f"{count(value)} {_WORDS[key]} is {count(least / value)}× below the least in its runs"
            )
    return f"This extrapolates far past the law's data: {'; '.join(beyond)}." if beyond else None
