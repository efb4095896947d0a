"""Writes a study's results as text, tables and plots.

`report` collects every number in one dict, which is report.json. `tables`, `text`, `latex`, `spreadsheet` and `plots`
only show that dict, so the files cannot disagree. `figures` computes the numbers that only the plots need.
"""
