"""The paper's experiments and our own, each a command that prints Markdown. docs/results.md has their results."""
