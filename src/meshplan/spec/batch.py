"""A batch given in tokens, as the commands and the Python API both take it."""

from meshplan.errors import InputError, Key


def sequences_in(tokens: int, seq_len: int, as_written: object) -> int:
    sequences, left = divmod(tokens, seq_len)
    if left:
        nearest = " or ".join(str(each * seq_len) for each in (sequences, sequences + 1) if each)
        raise InputError(
            Key("workload.batch_tokens"),
            f" {as_written} is not a whole number of {seq_len}-token sequences. "
            f"Use {nearest}. (4M is 4,000,000; 4Mi is 4,194,304.)",
            field="workload.batch_tokens",
        )
    return sequences


def sequences_between(low_tokens: int, high_tokens: int, seq_len: int, given_as: str) -> tuple[int, int]:
    """The least and the most whole sequences in a range of tokens."""
    least, most = -(-low_tokens // seq_len), high_tokens // seq_len
    if least > most:
        raise InputError(
            f"{given_as} holds no whole number of sequences. Put the smaller end first, or widen it."
        )
    return least, most
