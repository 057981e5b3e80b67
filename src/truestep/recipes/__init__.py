"""Reading recipes, and the bundled ones."""
