"""How the tables of many classes print memory."""


def megabytes(size: int | None) -> str:
    return "–" if size is None else f"{size / 1e6:.0f}"
