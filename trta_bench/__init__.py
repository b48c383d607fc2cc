"""What only experiments need. Each command of `trta` is a folder here."""
