"""The Anthropic Messages protocol, as Anthropic, Bedrock and compatible servers speak it."""
