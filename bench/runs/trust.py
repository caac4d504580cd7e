"""A run folder may name plugin code. That code runs only if this user has run it before."""

from pathlib import Path

from ... import UserError, upstreams
from ...tasks.files import digest, home
from ..config import Config
from ..heads import HEADS


def trust(config: Config) -> None:
    for source in _code_sources(config):
        _marker(source).parent.mkdir(parents=True, exist_ok=True)
        _marker(source).touch()


def check_trusted(config: Config) -> None:
    for source in _code_sources(config):
        if not _marker(source).exists():
            raise UserError(
                f"This run needs the code in {source}, which you have not run before. "
                "Read it, then repeat the command with --trust."
            )


def _code_sources(config: Config) -> list[str]:
    """Checkpoints are data, and registered or installed names are the user's own choice."""
    sources = [] if config.head in HEADS else [config.head]
    for name, _ in upstreams.registry.split_parts(config.upstream):
        if name not in upstreams.registry.cards():
            source = upstreams.resolve(name).source
            if not source.startswith(("hf:", "fairseq:", "builtin:")):
                sources.append(name)
    return sources


def _marker(source: str) -> Path:
    return home() / "trusted" / digest(source)
