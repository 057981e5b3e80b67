"""What would stop or spoil a run, found before a model loads."""
