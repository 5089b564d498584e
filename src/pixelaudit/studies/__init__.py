"""What is learnt from a run. Each study has its measurement, result and tables in one folder.

A study's `result` imports no PyTorch, since the page shows it.
"""
