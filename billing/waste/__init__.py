"""What was paid for and not used, and the rules that stop idle instances.

`division` is pure. `episodes` and `leaks` say when time was wasted however busy it looked,
`findings` prices all of it from the ledger, `analysis` gathers a month, and `report` sums what a
filter leaves.
"""
