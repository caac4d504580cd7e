"""From a corpus and a task to splits and windows, and the audit for leaks between them."""
