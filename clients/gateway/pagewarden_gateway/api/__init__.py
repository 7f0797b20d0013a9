"""What OpenAI's bodies mean, and how its replies are written."""
