"""Makes schemas, patterns and choices into grammars that are known to compile."""
