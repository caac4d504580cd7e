"""What is measured: manifests, audio, corpora, tasks and metrics."""

from pathlib import Path

DEMO_MANIFEST = Path(__file__).with_name("demo") / "manifest.csv"
