"""Other trainers' settings as recipes."""
