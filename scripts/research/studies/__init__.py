"""The experiments that are no single comparison. Each gives the rows of one table."""
