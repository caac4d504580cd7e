"""Systems that need no training. A file `some_name.py` with a `SomeName` is `head=some-name`."""
