"""verl's tools, built by verl's own loader and called as its `ToolAgentLoop` calls them."""
