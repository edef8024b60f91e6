"""The block pool: its table, its operations, and their simulation."""
