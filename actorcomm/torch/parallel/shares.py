"""How many of a number of things each rank gets. It is pure."""

from collections.abc import Sequence

from actorcomm.errors import InvalidArgument, require_count


def even_sizes(total: int, ranks: int) -> list[int]:
    """As `numpy.array_split` gives them."""
    return [total // ranks + (index < total % ranks) for index in range(ranks)]


def stretch_of(sizes: Sequence[int], index: int) -> range:
    return range(sum(sizes[:index]), sum(sizes[: index + 1]))


def check_sizes(
    what: str, sizes: object, ranks: int, total: int | None = None, minimum: int = 0
) -> list[int]:
    if not isinstance(sizes, Sequence) or len(sizes) != ranks:
        raise InvalidArgument(f"{what} must list a number for each of {ranks} ranks; got {sizes!r}")
    checked = [require_count(f"each of {what}", size, minimum) for size in sizes]
    if total not in (None, sum(checked)):
        raise InvalidArgument(f"{what} must add up to {total}; got {checked}")
    return checked
