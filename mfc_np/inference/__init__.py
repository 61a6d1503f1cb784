"""Running a detector on many files, and on the tiles of a large image."""
