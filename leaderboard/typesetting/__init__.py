"""Text and tables that fit a page. Nothing here knows what a result is."""
