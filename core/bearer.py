"""Reading `Authorization: Bearer TOKEN`, for the API, its express lanes, websockets and metrics."""


def token_in(header: str) -> str | None:
    """None for another scheme, or none. A bearer with no token has an empty one, to be refused."""
    scheme, _, token = header.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None
