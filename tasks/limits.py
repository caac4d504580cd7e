"""The sizes beyond which a corpus is refused, before any work is done on it."""

MAX_ROWS = 5_000_000
MAX_COLUMNS = 1000
MAX_LANGUAGES = 5000
MAX_LABEL_CHARACTERS = 200
MAX_SPLITS = 1000
MAX_FILE_HOURS = 24
