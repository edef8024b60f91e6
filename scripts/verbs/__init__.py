"""The verbs that take ordinary options. Each module's docstring is the verb's help text."""
