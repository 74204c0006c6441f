"""A distributed job on the client: finding its hosts, starting it, and reaching it later."""
