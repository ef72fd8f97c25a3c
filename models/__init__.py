"""The built-in models. `clinfer.engine.builtin` is the way in."""
