"""From the arguments of verl's `main_ppo` to a recipe."""
