"""Chat: prompts from messages, and replies into text, reasoning and tool calls."""
