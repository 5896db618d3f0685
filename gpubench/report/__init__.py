"""Show results: terminal tables, HTML and export formats."""
