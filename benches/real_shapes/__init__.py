"""The shapes of real models, for families.py. Each module has `MODELS`, a `shapes.RandomModel` for each name."""
