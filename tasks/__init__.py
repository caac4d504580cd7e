"""What is measured: manifests, audio, corpora, tasks and metrics."""
