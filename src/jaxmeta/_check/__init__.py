"""Metas against arrays or other metas.

`check` and `checked` first try a `CheckPlan` (`plan.py`), which is fast but can only say yes.
Otherwise a `Comparison` (`comparison.py`) pairs the leaves (`pairing.py`), compares their shapes
(`dims.py`), other fields (`fields.py`) and numbers (`values/`), and gives a `Diff` (`report.py`).
Under a trace, `values/staged.py` makes the check of the numbers part of the program.
"""
