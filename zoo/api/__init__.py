"""The public functions, one for each command. The CLI derives its flags and help from them.

Each function imports its workflow when it is called, so that `import zoo` does not import torch.
"""
