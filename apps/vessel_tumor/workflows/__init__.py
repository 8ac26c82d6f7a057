"""What a user asks for. The server and the command line both call these."""
