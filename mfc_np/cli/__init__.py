"""What the commands share: their arguments, their output formats, and how they exit."""
