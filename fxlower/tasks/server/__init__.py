"""Serves a task over HTTP, in OpenAI's protocol."""
