"""Numbers as the page gives them."""

_STRETCHES = 20


def number(value: float, digits: int = 4) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else rounded(value, digits)


def rounded(value: float, digits: int) -> str:
    """A score that is nearly perfect gets the digits that show that it is not."""
    text = f"{value:.{digits}g}"
    return rounded(value, digits + 1) if text in ("1", "100") and value < float(text) else text


def stretch_length(values: list[float]) -> int:
    """One training log of many is mostly noise, so a run is judged by the means of stretches."""
    return max(len(values) // _STRETCHES, 1)


def stretch_means(values: list[float]) -> list[float]:
    count = stretch_length(values)
    return [sum(values[at : at + count]) / count for at in range(len(values) % count, len(values), count)]
