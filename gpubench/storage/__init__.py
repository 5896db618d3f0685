"""Files on disk: downloads, the packed cache, results and atomic writes."""
