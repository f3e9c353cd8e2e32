"""Tables as people save them: CSV in its dialects, workbooks, and spellings of numbers and dates.

Nothing here knows what a table is about, and nothing uses the database.
"""
