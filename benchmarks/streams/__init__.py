"""How many tokens a second the server process can deliver, whatever the model costs."""
