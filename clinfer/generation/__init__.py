"""Language models: a decoder's signature, its decode step and cache, sampling, and prompts."""
