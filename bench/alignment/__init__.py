"""Lyrics alignment and transcription with a CTC recogniser."""
