"""The verbs that give no advice. Each module's `run` does the work of one."""
