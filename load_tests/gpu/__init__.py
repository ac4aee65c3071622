"""The GPU benchmark and report. Each figure stands beside its comparison from the same run.

The command that keeps the time and writes the report never loads torch, so nothing on the card can
stop it. Each row runs in a process of its own: `plan` lists the rows, and `table` measures them.
"""
