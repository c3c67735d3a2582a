"""Checks each operator's arguments and puts them in one form, for its kernel and its reference."""
