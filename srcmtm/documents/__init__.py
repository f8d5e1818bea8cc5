"""HTML, Markdown, gettext and XLIFF, each a thin adapter on a library."""
