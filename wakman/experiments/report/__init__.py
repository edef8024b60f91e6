"""Results files, their statistics, and the pages that show them."""
