"""The generated pages, with their charts and exports."""

from .build import build_site

__all__ = ["build_site"]
