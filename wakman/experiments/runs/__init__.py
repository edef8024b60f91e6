"""Stores runs: their folders, records, fingerprints and tables."""
