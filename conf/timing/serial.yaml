# One request at a time, in order of arrival, with one output token.
name: serial
