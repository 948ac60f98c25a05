"""From files, folders and hub names to rows that can be read in any order."""
