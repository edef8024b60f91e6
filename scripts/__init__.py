"""The command line, the benchmarks, and the scripts that rebuild the project's results."""
