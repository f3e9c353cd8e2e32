"""Reports: the cost explorer, statements, closing a month, exports and the weekly mail."""
