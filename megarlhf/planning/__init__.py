"""Where each role goes, and what that takes of memory and time. It needs no weights, no Megatron and no other rank."""
