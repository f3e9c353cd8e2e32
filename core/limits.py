"""The bounds on input that states none of its own. docs/api.md lists them."""

MOST_CHARACTERS = 1000
MOST_ITEMS = 10_000
