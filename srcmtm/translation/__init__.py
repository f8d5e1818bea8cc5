"""Text in, text out: the Translator, requests, the glossary, constraints and review."""
