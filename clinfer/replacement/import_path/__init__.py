"""On `sys.path`, this folder makes `import onnxruntime` give clinfer, in child processes too."""
