"""`wakman analyze`: which policy to run on some traffic, and whether the server keeps up."""
