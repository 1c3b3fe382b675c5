"""Running code on a board, or under an emulator."""
