from collections.abc import Iterable, Sequence
from typing import Any

from django.db import connection, models, transaction


def insert(
    model: type[models.Model], names: Sequence[str], rows: Iterable[Sequence[Any]], **shared: Any
) -> None:
    """Several times quicker than `bulk_create`, for rows of plain numbers, text and dates.

    `names` and `shared` name columns. The others get their defaults.
    """
    fields = [field for field in model._meta.concrete_fields if not field.primary_key]
    rest = {f.column: f.get_default() for f in fields if f.column not in names} | shared
    columns = [connection.ops.quote_name(str(name)) for name in (*names, *rest)]
    table, slots = connection.ops.quote_name(model._meta.db_table), ["%s"] * len(columns)
    with transaction.atomic(savepoint=False), connection.cursor() as cursor:
        cursor.executemany(
            f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join(slots)})",
            [(*row, *rest.values()) for row in rows],
        )
