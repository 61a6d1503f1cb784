"""Speed measurements. Each file with a `main` is a command; docs/performance.md has their results."""
