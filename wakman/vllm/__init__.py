"""What runs inside vLLM. Importing this package does not import vLLM."""
