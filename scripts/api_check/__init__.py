"""Lists what a checkout offers its users as facts, each a line of text."""
