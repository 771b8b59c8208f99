"""What all formats that hold a table share: the rules for its header, its columns and its cells."""
