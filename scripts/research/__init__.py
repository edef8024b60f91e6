"""The scripts that tune the defaults and rebuild `results/`. The wheel leaves them out."""
