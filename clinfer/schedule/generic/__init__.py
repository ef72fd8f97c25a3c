"""Plans that need only a few fixed kernels, which give a model's first answers while its own compile."""
