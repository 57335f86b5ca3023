"""From users' files to groups of token ids."""
