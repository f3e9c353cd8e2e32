from typing import Any

PAGES: list[Any] = []
RESOURCES: dict[str, Any] = {}
API: list[Any] = []
