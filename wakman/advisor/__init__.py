"""The verbs that advise an operator: `analyze`, `plan` and `calibrate`."""
