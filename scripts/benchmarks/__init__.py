"""The cases of `wakman bench`. Each races our code against a peer."""
