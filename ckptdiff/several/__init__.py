"""The commands on a folder of several models: each part in turn, and one result for all."""
