"""From a row, in the layouts of published datasets, to the fields of a chat request. `sample.py` is the way in."""
