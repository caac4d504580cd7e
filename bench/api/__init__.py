"""The functions of `lidbench.bench`, one for each command."""
