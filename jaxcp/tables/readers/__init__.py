"""A reader for each file format. `open_table` in `dispatch.py` selects one by path."""
