"""`UserError`, and formatting helpers for error messages."""

from collections.abc import Iterable


class UserError(Exception):
    """An error that the user can fix. The CLI prints it without a traceback.

    Args:
        message: Names the file or option, the cause and the fix.
    """

    def __init__(self, message: str) -> None:
        # DataLoader re-raises a worker's error with the traceback prepended. Strip it.
        super().__init__(message.rpartition(f"\n{__name__}.UserError: ")[2].rstrip())


def build_conflict_error(option: str, requested: object, stored: object) -> UserError:
    return UserError(
        f"{option} is {requested} here, but the run was trained with {stored}. "
        "Keep the original value, or start a new run."
    )


def format_bullets(items: Iterable[object]) -> str:
    return "".join(f"\n  - {item}" for item in items)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
