"""OpenAI's Responses protocol. Nothing is stored with the server, so each request is whole."""
