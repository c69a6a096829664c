"""The registry client: credentials, pulling and pushing."""
