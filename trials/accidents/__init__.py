"""One accident a file.

`happen(scene)` changes the files and says what it did, or raises `CannotHappen`. In a pair, the one
with the lower `ORDER` comes first, so that none has to read a file that another has ruined.
"""
